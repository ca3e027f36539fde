"""The table of calls that each GPU vendor fills in, and what their statuses mean."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any, TypeAlias

from runtime.backends.interface import Dim3, Memory
from runtime.errors import DeviceError, install_hint

Call: TypeAlias = Callable[..., Any]
"""A function of the bindings. It returns `(status, *outputs)`; after an error outputs are junk."""

# HIP numbers its statuses as CUDA does.
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NO_DEVICE = 100
NOT_FOUND = 500
NOT_READY = 600
CAPTURE_INVALIDATED = 901
FORKED = -1
RELAXED_CAPTURE = 2
FATAL = frozenset(
    {FORKED, 4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999}
)
"""The statuses after which a context does no more work: bad accesses, traps, lost hardware."""

FORK_ADVICE = (
    "a GPU cannot be used in a process that was forked after its driver was initialised; "
    'use the "spawn" start method, as in multiprocessing.get_context("spawn")'
)

# Besides allocating and freeing: the calls that wait for the device, or that may allocate or free.
_UNSAFE_IN_CAPTURE = (
    *("query", "query_stream", "synchronize", "elapsed", "memory_info", "advise"),
    *("create_stream", "destroy_stream", "create_event", "destroy_event"),
    *("load_module", "unload_module", "get_function", "instantiate", "destroy_executable"),
)

_initialised_by: dict[str, int] = {}  # a process id for each vendor


def note_initialised(policy: str) -> None:
    """Record that this process uses a vendor's driver. Raises if a forked parent already did."""
    if _initialised_by.setdefault(policy, os.getpid()) != os.getpid():
        raise DeviceError(FORK_ADVICE)


def is_present(policy: str, probe: Callable[[], bool]) -> bool:
    """Probing initialises the driver, so a GPU that was found is never looked for again."""
    if policy not in _initialised_by and probe():
        note_initialised(policy)
    return policy in _initialised_by


def not_installed(what: str, policy: str) -> DeviceError:
    return DeviceError(f"{what} is not installed: {install_hint(policy)}")


def unusable(what: str, why: str, policy: str) -> DeviceError:
    return DeviceError(f"{what} cannot be used ({why}); for one that can, {install_hint(policy)}")


def import_extra(module: str, package: str, policy: str) -> Any:
    """Import a module of a package that the vendor's extra installs."""
    try:
        return import_module(module)
    except ImportError as error:
        for found in metadata.distributions(name=package):
            raise unusable(f"{package} {found.version}", str(error), policy) from error
        raise not_installed(package, policy) from error


def describe(status: int) -> str:
    return FORK_ADVICE if status == FORKED else getattr(status, "name", f"status {status}")


def expect(action: str, result: tuple[Any, ...]) -> Any:
    """The outputs of a call that must succeed, and needs no device to be current."""
    if result[0]:
        raise DeviceError(f"{action} failed: {describe(result[0])}")
    return outputs(result)


def outputs(result: tuple[Any, ...]) -> Any:
    return result[1] if len(result) == 2 else result[1:]


@dataclass(kw_only=True)
class Driver:
    """A vendor's calls, with the arguments of CUDA's. There is one for each vendor in a process.

    In a forked child every entry returns `FORKED`, so the hot path need not check for a fork.
    """

    create_stream: Call
    destroy_stream: Call
    wrap_stream: Callable[[int], Any]
    wrap_graph: Callable[[int], Any]
    priority_range: Call
    launch: Call
    wrap_table: Callable[[int], Any]
    """The address of a table of arguments, in the form that `launch` takes fastest."""
    no_extra: Any
    """The cheapest value that the bindings take as a null last argument of `launch`."""
    copy: Call
    set_bytes: Call
    prefetch: Call
    """Takes an address, a size, a device number or None for the host, and a stream."""
    write_word: Call
    record: Call
    wait: Call

    create_event: Call
    """Takes whether the event is a timer."""
    destroy_event: Call
    query: Call
    query_stream: Call
    synchronize: Call
    elapsed: Call

    load_module: Call
    unload_module: Call
    get_function: Call

    allocate: Mapping[Memory, Call]
    free: Mapping[Memory, Call]
    memory_info: Call
    advise: Call
    """Takes an address, a size, the advice's number, and a device number or None for the host."""

    create_graph: Call
    destroy_graph: Call
    dependencies: Callable[[Iterable[Any]], Any]
    """Node handles in the form that the `add_` calls take."""
    kernel_parameters: Callable[[Any, Dim3, Dim3, int, int], Any]
    """Describes a node by its function, grid, block, shared bytes and table of arguments."""
    add_kernel: Call
    add_empty: Call
    add_record: Call
    add_child: Call
    exchange_capture_mode: Callable[[Any], int]
    """The C function, which swaps this thread's mode with the one that it is pointed at."""
    begin_capture: Call
    end_capture: Call
    nodes: Call
    node_type: Call
    child_graph: Call
    instantiate: Call
    update_kernel: Call
    launch_graph: Call
    destroy_executable: Call

    forked: bool = False

    def __post_init__(self) -> None:
        for name in _UNSAFE_IN_CAPTURE:
            setattr(self, name, self.relaxed(getattr(self, name)))
        self.allocate = {memory: self.relaxed(call) for memory, call in self.allocate.items()}
        self.free = {memory: self.relaxed(call) for memory, call in self.free.items()}
        os.register_at_fork(after_in_child=self._disconnect)

    def relaxed(self, call: Call) -> Call:
        """The call, exempt from the restrictions of any capture that is under way.

        While one thread captures in global mode, as `torch.cuda.graph` does, an unsafe call on any
        other thread fails and invalidates that capture. Ours never touch the captured streams.
        """
        exchange = self.exchange_capture_mode

        def relaxed(*arguments: object) -> Any:
            mode = ctypes.byref(ctypes.c_int(RELAXED_CAPTURE))
            failed = exchange(mode)
            try:
                return call(*arguments)
            finally:
                if not failed:
                    exchange(mode)

        return relaxed

    def _disconnect(self) -> None:
        for name, entry in list(vars(self).items()):
            if callable(entry):
                setattr(self, name, lambda *arguments: (FORKED,))
        self.forked = True
