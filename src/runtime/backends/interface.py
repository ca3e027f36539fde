"""What a back end provides: a device, its streams, its events and its native graphs.

Every call is plain and synchronous, may come from any thread, and leaves that thread's current
device as it was. Addresses are integers. The layers above keep the calls that block off the event
loop, and never leave a stream with more than `MAX_DEPTH` unfinished calls.

A failed call raises `OutOfMemory`, `KernelError` (a compile or launch that was refused) or
`DeviceError`. Once the device has faulted, `Device.fault` holds the first error and later errors
name it. `close` and `free` never raise.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from runtime.backends.matrices import MatrixProduct
from runtime.backends.torch_pool import TorchPool
from runtime.errors import DeviceError
from runtime.limits import MAX_INLINE_COPY

MAX_DEPTH = 960
"""A driver blocks the caller once a stream has 1,021 unfinished calls. This leaves a margin."""

Dim3: TypeAlias = tuple[int, int, int]
Memory: TypeAlias = Literal["device", "pinned", "managed"]
Advice: TypeAlias = Literal[
    "mostly_read",
    "preferred_location_device",
    "preferred_location_host",
    "accessed_by_device",
    "accessed_by_host",
]
ALIGNMENT = 256
BLAS_ENTRY = "<blas>"
"""The entry point of a program with no source, which `Device.load` gives as its `Blas`."""

Function: TypeAlias = Any
Node: TypeAlias = Any
Copy: TypeAlias = tuple[int, int, int]
"""A source address, a destination address and a number of bytes."""


class Replay(Protocol):
    def __call__(self, count: int, copies: Sequence[Copy] = ()) -> None:
        """Make some copies, launch a native graph, and signal a count when that has ended."""


@dataclass(frozen=True)
class Target:
    """What a device can do. Code above the back ends asks this, and never names a vendor."""

    processors: int
    thread_blocks: bool
    """A launch is a grid of blocks of threads. Otherwise it is chunks of vectorised loops."""
    separate_memory: bool
    """Its memory is across a bus, so values reach it through pinned memory."""
    driver_streams: bool
    """Its streams belong to a driver: other libraries can queue work on them, that work can be
    captured, and the host must poll to learn how far they have got."""
    graph_loops: bool
    """A native graph can hold loops and conditions."""
    early_launch: bool
    """A kernel in a native graph can start before its predecessor has ended."""
    streams: int
    """How many streams are worth scheduling onto."""
    concurrent_runs: int
    """How many runs of one plan are worth having in flight."""
    seconds_per_operation: float
    """A rough figure, good only for ranking work."""
    staged_input_bytes: int
    """A plan copies a NumPy input up to this size into memory that it keeps for the purpose.
    Above it, pointing the kernels at other memory is cheaper."""
    copied_result_bytes: int = 64 << 10
    """A NumPy result up to this size is a copy. A larger one is the memory that it was put in."""
    max_graph_updates: float = math.inf
    """Finite if updating a native graph takes memory that only closing the graph frees."""

    @staticmethod
    def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
        """Rounded up, by default so that the next buffer starts as an allocation would."""
        return -(-nbytes // alignment) * alignment


def host_target(cores: int) -> Target:
    return Target(
        cores,
        thread_blocks=False,
        separate_memory=False,
        driver_streams=False,
        graph_loops=True,
        early_launch=False,
        streams=8,
        concurrent_runs=max(cores, 4),
        seconds_per_operation=2e-10,
        staged_input_bytes=64 << 10,
    )


def gpu_target(processors: int) -> Target:
    """What every GPU can do. A vendor's device adds to it."""
    return Target(
        processors,
        thread_blocks=True,
        separate_memory=True,
        driver_streams=True,
        graph_loops=False,
        early_launch=False,
        streams=4,
        concurrent_runs=32,
        seconds_per_operation=1e-12,
        staged_input_bytes=MAX_INLINE_COPY,
    )


@dataclass(frozen=True)
class DeviceInfo:
    """Facts about a device. Memory is in bytes: shared for each block, and constant in all."""

    policy: str
    id: int
    name: str
    uuid: str
    architecture: str
    processors: int
    warp_size: int
    shared_memory: int
    constant_memory: int
    pci_address: str


class MemoryInfo(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    total: int


@dataclass(frozen=True)
class PointerAttribute:
    """What an address points at. A field is None where it does not apply."""

    memory: Memory | Literal["unregistered"]
    device: int | None
    host_address: int | None
    device_address: int | None


class Launch(NamedTuple):
    """One kernel launch. Each argument is one little-endian 8-byte word of `words`."""

    function: Function
    grid: Dim3
    block: Dim3
    shared: int
    words: bytes
    cost: float | None = None
    """A bound on its simple operations, for a back end that chooses threads by it."""


class Compiler(Protocol):
    @property
    def identity(self) -> str:
        """All that affects the output besides the source: version, options, target, prelude."""

    def compile(self, source: str) -> bytes:
        """It blocks."""


class Event(ABC):
    """A mark in a stream. It is recorded again only when its last record is done."""

    @abstractmethod
    def done(self) -> bool:
        """Never blocks, whatever other threads are doing."""

    @abstractmethod
    def wait(self) -> None:
        """It blocks."""

    @abstractmethod
    def elapsed_ns(self, start: Event) -> int: ...

    def watch(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """Call back, from any thread, once the latest record is done. A driver's event does not."""

    @abstractmethod
    def close(self) -> None: ...


class Stream(ABC):
    handle: int
    progress: Sequence[int]
    """One word: the count of the last `signal` that the device has reached, at first 0."""

    @abstractmethod
    def prepare(self, launch: Launch) -> Callable[[], None]:
        """A function that makes this launch on this stream, each time that it is called."""

    def launch(self, launch: Launch) -> None:
        self.prepare(launch)()

    def check(self) -> None:  # noqa: B027
        """Raise if the device has faulted. It never blocks."""

    @abstractmethod
    def signal(self, count: int) -> None:
        """Store `count` in `progress` once the host can see the results of all earlier work."""

    @abstractmethod
    def copy(self, source: int, destination: int, nbytes: int) -> None:
        """Copy between any two allocations of this device. It blocks if both are pinned."""

    @abstractmethod
    def zero(self, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def prefetch(self, address: int, nbytes: int, to_host: bool) -> None: ...

    @abstractmethod
    def record(self, event: Event) -> None: ...

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Order later work after the event's latest record."""

    @abstractmethod
    def close(self) -> None: ...


class NativeGraph(ABC):
    """Work that is described once, node by node, and launched by one call.

    `instantiate` and the methods after it are called on the outermost graph, and cover the bodies
    of its loops. It is launched only when its last launch is done.
    """

    updates: dict[Node, Callable[[], None]]
    """Results of `prepare_update`, by node. The next launch applies and removes them."""

    @abstractmethod
    def add_launch(self, launch: Launch, after: Sequence[Node], chained: bool = False) -> Node:
        """With `chained`, the kernel may start early: it and its one predecessor are chained."""

    @abstractmethod
    def add_join(self, after: Sequence[Node]) -> Node: ...

    @abstractmethod
    def add_record(self, event: Event, after: Sequence[Node]) -> Node:
        """The event is pending from each launch until this node is reached."""

    @abstractmethod
    def add_captured(
        self,
        stream: Stream,
        work: Callable[[], None],
        after: Sequence[Node],
        pool: TorchPool | None = None,
    ) -> Node:
        """Record what `work` puts on `stream`; `KernelError` if a replay is unsafe. It blocks.

        Work that may use PyTorch needs a `pool`, which must live as long as the graph.
        """

    @abstractmethod
    def condition(self, word: int) -> int:
        """Make the condition of one `add_loop` on this graph, if `Target.graph_loops`.

        A GPU returns a handle for kernels to `steer`. The host reads the byte at `word`.
        """

    @abstractmethod
    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[Node]
    ) -> tuple[Node, NativeGraph]:
        """A node whose body runs while (or, without `repeat`, if) the condition holds."""

    @abstractmethod
    def instantiate(self) -> None:
        """It blocks, in proportion to the number of nodes."""

    @abstractmethod
    def prepare_update(self, node: Node, launch: Launch) -> Callable[[], None]:
        """A reusable entry for `updates`, which gives a launch node new geometry and words."""

    @abstractmethod
    def prepare_replay(self, stream: Stream) -> Replay: ...

    @abstractmethod
    def close(self) -> None: ...


class Blas(ABC):
    """A device's library for matrix products. Any threads may use it at once.

    Without `Target.driver_streams` it is also a `Function`, whose words are a `MatrixProduct`'s.
    """

    @abstractmethod
    def multiply(self, stream: Stream, product: MatrixProduct) -> None:
        """Put a product on a stream, which may be capturing. On a GPU it may block."""


class Device(ABC):
    """One runner's hold on a device. Opening it blocks."""

    info: DeviceInfo
    target: Target
    compiler: Compiler
    dlpack_types: dict[Memory, int]
    fault: DeviceError | None = None
    priorities: range
    """Of streams, from the most urgent to the least."""

    def connect(self, on_progress: Callable[[], None], in_flight: Sized) -> None:  # noqa: B027
        """Offer a device that is not polled a way to report a `signal`, and a measure of load."""

    @abstractmethod
    def __enter__(self) -> object:
        """Make the device current in this thread, for another library's calls. Entries nest."""

    @abstractmethod
    def __exit__(self, *exception: object) -> None:
        """Put back what was current before."""

    @abstractmethod
    def stream(self, priority: int) -> Stream:
        """The priority is within `priorities`."""

    @abstractmethod
    def foreign_stream(self, number: int | None) -> Stream:
        """Another library's stream, numbered as DLPack does; `ValueError` for a bad number."""

    @abstractmethod
    def event(self, timer: bool) -> Event: ...

    @abstractmethod
    def graph(self) -> NativeGraph: ...

    @abstractmethod
    def load(self, binary: bytes, entry: str) -> Function:
        """It blocks, and on a GPU blocks other threads' launches too."""

    @abstractmethod
    def blas(self) -> Blas:
        """The first call blocks as `load` does, and is a `DeviceError` if the library is absent."""

    @abstractmethod
    def allocate(self, nbytes: int, memory: Memory) -> int:
        """It blocks; pinning blocks other threads' launches too.

        The result has the `ALIGNMENT`. Host and kernels reach pinned memory at one address.
        """

    @abstractmethod
    def free(self, address: int, memory: Memory) -> None:
        """On a GPU it blocks until the device is idle, and blocks other threads' launches too."""

    @abstractmethod
    def memory_info(self) -> MemoryInfo: ...

    @abstractmethod
    def pointer_attribute(self, address: int) -> PointerAttribute: ...

    @abstractmethod
    def advise(self, address: int, nbytes: int, advice: Advice, on: bool) -> None: ...

    @abstractmethod
    def start_range(self, name: str, color: int | None) -> object:
        """Open a profiler range that any thread may end, in any order. `color` is 0xRRGGBB."""

    @abstractmethod
    def end_range(self, token: object) -> None: ...

    @abstractmethod
    def set_profiling(self, on: bool) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Unload its functions and BLAS. It blocks as `free` does, which still works afterwards."""
