"""The other libraries. A workload is written once, against the namespace `xp` that each provides.

Each is imported only when it is timed, so that a missing one costs only its own entries.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

NAMES = ("numpy", "numba", "dask", "cupy", "torch", "torch.compile", "jax.jit", "driver")
_SHARED = "stack", "tanh", "exp", "sqrt", "clip", "zeros_like", "amax"


class Work(NamedTuple):
    function: Callable
    """`function(xp, *uploaded, *resident)` gives one array."""
    resident: Sequence[np.ndarray] = ()
    """On the device before the clock starts."""
    uploaded: Sequence[np.ndarray] = ()
    """Taken from the host on each call."""
    loops: str | None = None
    """The name of the same work in `benchmarks.loops`, for Numba."""
    fetch: bool = True
    """Whether the result is brought to the host."""
    iterates: bool = False
    """Whether it calls `xp.iterate`, whose step is then what PyTorch compiles and captures."""
    repeats: bool = False
    """Whether it calls `xp.repeat`. PyTorch then compiles the step, and captures all the steps."""
    generators: int = 0
    """How many random generators its `loops` take, as a tuple after the arrays."""


@dataclass
class Lane:
    """One client's way into a library: `finish(start())` blocks until it has the result."""

    start: Callable
    finish: Callable = lambda started: started
    ready: Callable | None = None
    to_numpy: Callable = np.asarray
    starts_at_once: bool = False

    def ways(self):
        return ["inline", "to_thread", *["polled"] * bool(self.ready)]

    def inline(self):
        return self.finish(self.start())

    async def to_thread(self):
        if self.starts_at_once:
            return await asyncio.to_thread(self.finish, self.start())
        return await asyncio.to_thread(self.inline)

    async def polled(self):
        started = self.start()
        while not self.ready(started):
            await asyncio.sleep(0)
        return self.finish(started)


def usual(gpu):
    # NumPy is no rival to a GPU, and on a CPU torch.compile takes minutes over the whole suite.
    return [name for name in NAMES if name != ("numpy" if gpu else "torch.compile")]


def suits(library, gpu):
    if library in ("cupy", "driver") or library.endswith("graph"):
        return gpu
    return not gpu or library.split()[0] not in ("numba", "dask")


def _namespace(module, **particular):
    xp = ModuleType("xp")  # which torch.compile sees through
    vars(xp).update({name: getattr(module, name) for name in _SHARED})
    xp.axpy = lambda a, x, y, out: a * x + y
    xp.iterate, xp.repeat = _iterate, _repeat
    vars(xp).update(particular)
    return xp


def _iterate(step, state, limit):
    """Apply `step` up to `limit` times, while the last of `state` is positive."""
    for _ in range(limit):
        if not float(state[-1]) > 0:
            break
        state = step(*state)
    return state


def _repeat(step, state, count):
    for _ in range(count):
        state = step(*state)
    return state


def _generator(seed):
    """The fastest that NumPy has."""
    return np.random.Generator(np.random.SFC64(seed))


def _by_slices(extend):
    """A correlation as a sum of shifted slices, which compilers fuse into one loop."""

    def correlate(image, weights, axis):
        wide, n = extend(image, len(weights) // 2, axis), image.shape[axis]
        terms = [
            weight * (wide[:, k : k + n] if axis else wide[k : k + n])
            for k, weight in enumerate(weights)
            if weight
        ]
        return sum(terms[1:], terms[0])

    return correlate


def _like_numpy(module, ndimage, generator):
    weights = cache(module.array)
    return _namespace(
        module,
        pad=lambda a: module.pad(a, 1),
        correlate=lambda a, w, axis: ndimage.correlate1d(
            a, weights(tuple(w)), axis, mode="nearest"
        ),
        axpy=lambda a, x, y, out: module.add(module.multiply(x, a, out=out), y, out=out),
        bincount=lambda a: module.bincount(a, minlength=256),
        normal=lambda seed, stream, n: generator.standard_normal(n, dtype=np.float32),
        to_bytes=lambda a: a.astype("uint8"),
        top_k=lambda a, k: (top := module.argpartition(a, -k)[-k:])[module.argsort(-a[top])],
        argsort=lambda a: module.argsort(a, kind="stable"),
    )


def ours(g):
    """The namespace for a graph's buffers. It is NumPy itself, with the graph's loops."""
    return _namespace(
        np,
        pad=lambda a: np.pad(a, 1),
        iterate=lambda step, state, limit: g.iterate(step, state, lambda *s: s[-1] > 0, limit),
        repeat=lambda step, state, count: g.iterate(step, state, max_iterations=count),
        top_k=lambda a, k: g.top_k(a, k)[1],
        argsort=np.argsort,
    )


def _numpy(work, gpu):
    from scipy import ndimage

    xp = _like_numpy(np, ndimage, _generator(0))
    return lambda: Lane(partial(work.function, xp, *work.uploaded, *work.resident))


@cache
def _jitted(name, parallel):
    import numba

    from benchmarks import loops

    return numba.njit(
        getattr(loops, name), parallel=parallel, fastmath=True, nogil=True, error_model="numpy"
    )


def _numba(work, gpu, parallel):
    arguments = [*work.uploaded, *work.resident]
    if work.generators:
        arguments.append(tuple(map(_generator, range(work.generators))))
    return lambda: Lane(partial(_jitted(work.loops, parallel), *arguments))


def _cupy(work, gpu):
    import cupy
    import cupyx
    from cupyx.scipy import ndimage

    cupy.get_default_memory_pool().free_all_blocks()
    xp = _like_numpy(cupy, ndimage, cupy.random.default_rng(0))
    resident = [cupy.asarray(a) for a in work.resident]
    xp.axpy = cupy.ElementwiseKernel("float32 a, T x, T y", "T out", "out = a * x + y", "axpy")
    cupy.cuda.runtime.deviceSynchronize()

    def lane():
        stream = cupy.cuda.Stream(non_blocking=True)

        def start():
            with stream:
                result = work.function(xp, *map(cupy.asarray, work.uploaded), *resident)
                if not work.fetch:
                    return result
                outbox = cupyx.empty_pinned(result.shape, result.dtype)
                return result.get(stream, out=outbox, blocking=False)

        def finish(result):
            stream.synchronize()
            return result

        return Lane(start, finish, lambda _: stream.done, cupy.asnumpy)

    return lane


def _torch(work, gpu, compiled=False, graph=False):
    import torch

    device, pad = "cuda" if gpu else "cpu", torch.nn.functional.pad
    if gpu:
        torch.cuda.set_stream(torch.cuda.default_stream())  # an earlier lane left its own current
    xp = _namespace(
        torch,
        pad=lambda a: pad(a, (1, 1, 1, 1)),
        correlate=_by_slices(
            lambda a, r, axis: pad(a[None], (r, r, 0, 0) if axis else (0, 0, r, r), "replicate")[0]
        ),
        axpy=lambda a, x, y, out: torch.add(y, x, alpha=a, out=out),
        bincount=lambda a: torch.bincount(a, minlength=256),
        normal=lambda seed, stream, n: torch.randn(n, dtype=torch.float32, device=device),
        to_bytes=lambda a: a.to(torch.uint8),
        top_k=lambda a, k: torch.topk(a, k).indices,
        argsort=lambda a: torch.sort(a, stable=True).indices,
    )
    resident = [torch.from_numpy(a).to(device) for a in work.resident]
    if compiled:
        torch.compiler.reset()
    optimise = partial(torch.compile, dynamic=False) if compiled else lambda function: function

    def function(*arrays):
        return work.function(xp, *arrays)

    if work.repeats:
        xp.repeat = lambda step, state, count: _repeat(optimise(step), state, count)
    elif not work.iterates:
        function = optimise(function)
    elif compiled or graph:
        xp.iterate = _InPlace(lambda f: _captured(optimise(f)) if graph else optimise(f))
    if gpu:
        return partial(_torch_lane, work, function, resident, graph and not work.iterates)
    return lambda: Lane(partial(function, *map(torch.from_numpy, work.uploaded), *resident))


class _InPlace:
    """`xp.iterate` over tensors that stay where they are, as a CUDA graph needs."""

    def __init__(self, optimise):
        self._optimise, self._state, self._advance = optimise, None, None

    def __call__(self, step, state, limit):
        if self._state is None:
            # On a CPU, torch.compile drops a write to a 0-d float64 tensor.
            self._state = held = [each.reshape(each.shape or 1).clone() for each in state]

            def advance():
                for old, new in zip(held, step(*held), strict=True):
                    old.copy_(new)

            self._advance = self._optimise(advance)
        for old, new in zip(self._state, state, strict=True):
            old.copy_(new)
        return _iterate(lambda *held: (self._advance(), held)[1], self._state, limit)


def _captured(function):
    """`function` as a CUDA graph, which replays on the current stream."""
    import torch

    function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()
    # The graph does not keep the tensors that it reads alive; the function does.
    return lambda keep=function: (graph.replay(), result)[1]


def _torch_lane(work, function, resident, graph):
    import torch

    stream, done = torch.cuda.Stream(), torch.cuda.Event()
    inboxes = [torch.from_numpy(a).pin_memory() for a in work.uploaded]
    staging = [(box.numpy(), a) for box, a in zip(inboxes, work.uploaded, strict=True)]
    inputs = [box.cuda() for box in inboxes]
    torch.cuda.synchronize()
    outbox = function(*inputs, *resident).cpu().pin_memory() if work.fetch else None
    fetched = outbox.numpy() if work.fetch else None
    torch.cuda.synchronize()

    def enqueue():
        for tensor, box in zip(inputs, inboxes, strict=True):
            tensor.copy_(box, non_blocking=True)
        result = function(*inputs, *resident)
        return outbox.copy_(result, non_blocking=True) if work.fetch else result

    launch = _captured(enqueue) if graph else enqueue

    def start():
        for box, values in staging:
            box[...] = values
        torch.cuda.set_stream(stream)
        result = launch()
        done.record(stream)
        return result

    def finish(result):
        done.synchronize()
        return fetched.copy() if work.fetch else result

    to_numpy = np.asarray if work.fetch else lambda tensor: tensor.cpu().numpy()
    return Lane(start, finish, lambda _: done.query(), to_numpy, starts_at_once=graph)


def _jax(work, gpu):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the device is shared with the others
    import jax
    from jax import numpy as jnp

    def iterate(step, state, limit):
        return jax.lax.while_loop(
            lambda carry: (carry[0] < limit) & (carry[1][-1] > 0),
            lambda carry: (carry[0] + 1, step(*carry[1])),
            (0, state),
        )[1]

    def repeat(step, state, count):
        return jax.lax.fori_loop(0, count, lambda _, state: step(*state), state)

    def normal(seed, stream, n):
        return jax.random.normal(jax.random.key(seed[0] + stream), (n,), "float32")

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # as PyTorch and CuPy compute
    jax.config.update("jax_default_device", device := jax.devices("gpu" if gpu else "cpu")[0])
    xp = _namespace(
        jnp,
        pad=lambda a: jnp.pad(a, 1),
        correlate=_by_slices(
            lambda a, r, axis: jnp.pad(a, [(0, 0), (r, r)] if axis else [(r, r), (0, 0)], "edge")
        ),
        bincount=lambda a: jnp.bincount(a.astype("int32"), length=256),
        normal=normal,
        to_bytes=lambda a: a.astype("uint8"),
        iterate=iterate,
        repeat=repeat,
        top_k=lambda a, k: jax.lax.top_k(a, k)[1],
        argsort=jnp.argsort,
    )
    function = jax.jit(partial(work.function, xp))
    resident = [jax.device_put(a, device) for a in work.resident]

    def start():
        result = function(*work.uploaded, *resident)
        if work.fetch and gpu:
            result.copy_to_host_async()
        return result

    finish = np.asarray if work.fetch else lambda result: result.block_until_ready()
    # On a CPU, JAX computes small results inside the call, so polling there may block the loop.
    return lambda: Lane(start, finish, (lambda result: result.is_ready()) if gpu else None)


LIBRARIES = {
    "numpy": _numpy,
    "numba serial": partial(_numba, parallel=False),
    "numba parallel": partial(_numba, parallel=True),
    "cupy": _cupy,
    "torch eager": _torch,
    "torch graph": partial(_torch, graph=True),
    "torch.compile": partial(_torch, compiled=True),
    "torch.compile graph": partial(_torch, compiled=True, graph=True),
    "jax.jit": _jax,
}
"""Each takes a `Work` and whether to use the GPU, and gives a maker of lanes."""
