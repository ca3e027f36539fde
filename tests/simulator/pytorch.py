"""A stand-in for the few calls of PyTorch's GPU build that recording needs, on a simulated device.

Its tensors are packed, and can only be copied and joined. Memory behaves as PyTorch's does: what a
capture allocates stays in that capture's pool, and all else is freed with its last reference, so
the simulator reports any later use.
"""

import itertools
import math
import threading
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np


class Storage:
    def __init__(self, address, release=None):
        self._address, self._release = address, release

    def data_ptr(self):
        return self._address

    def __del__(self):
        if self._release:
            self._release()


class Pool:
    def __init__(self, number):
        self.id, self.sizes, self.free, self.users = (0, number), {}, [], 0


def stand_in(device):
    """A module to put in `sys.modules["torch"]`. Its `graphs` are the recordings that are alive,
    and `empty_cache` frees the memory that has been dropped."""
    driver, local, numbers = device.driver, threading.local(), itertools.count(1)
    graphs, pools, dropped = [], {}, []

    def current():
        return device.foreign_stream(local.handle)

    def allocate(nbytes):
        if not (pool := getattr(local, "pool", None)):
            address = device.allocate(nbytes or 1, "device")
            return Storage(address, lambda: dropped.append(address))
        if address := next((each for each in pool.free if pool.sizes[each] >= nbytes), None):
            pool.free.remove(address)
        else:
            pool.sizes[address := device.allocate(nbytes or 1, "device")] = nbytes
        return Storage(address, lambda: pool.free.append(address))

    def empty_cache():
        while dropped:
            device.free(dropped.pop(), "device")

    class Tensor:
        _version = 0

        def is_inference(self):
            return False

        def __init__(self, shape, dtype, storage=None):
            self.shape, self.dtype = shape, dtype
            self.nbytes = math.prod(shape) * np.dtype(dtype.removeprefix("torch.")).itemsize
            self._storage = storage or allocate(self.nbytes)

        def untyped_storage(self):
            return self._storage

        def data_ptr(self):
            return self._storage.data_ptr()

        def copy_(self, source):
            current().copy(source.data_ptr(), self.data_ptr(), self.nbytes)
            self._version += 1
            return self

        def zero_(self):
            current().zero(self.data_ptr(), self.nbytes)
            return self

        def clone(self):
            return Tensor(self.shape, self.dtype).copy_(self)

        def item(self):
            """It only waits, as reading a value must."""
            current().check()
            with closing(device.event(False)) as event:
                current().record(event)
                event.wait()

    def cat(tensors):
        first, rows = tensors[0], sum(each.shape[0] for each in tensors)
        result, offset = Tensor((rows, *first.shape[1:]), first.dtype), 0
        for each in tensors:
            current().copy(each.data_ptr(), result.data_ptr() + offset, each.nbytes)
            offset += each.nbytes
        return result

    def from_dlpack(array):
        assert array.contiguous
        return Tensor(array.shape, f"torch.{array.dtype}", Storage(array.address))

    @contextmanager
    def stream(handle):
        before, local.handle = getattr(local, "handle", None), handle
        try:
            yield
        finally:
            local.handle = before

    class CUDAGraph:
        def __init__(self, keep_graph):
            assert keep_graph

        def capture_begin(self, pool=None, *, capture_error_mode):
            assert capture_error_mode == "thread_local"
            self._pool = local.pool = pools[pool] if pool else Pool(next(numbers))
            pools[self.pool()] = self._pool
            self._pool.users += 1
            device.call("recording", driver.begin_capture, current().native)

        def capture_end(self):
            local.pool = None
            self._graph = device.call("recording", driver.end_capture, current().native)
            graphs.append(self)

        def pool(self):
            return self._pool.id

        def raw_cuda_graph(self):
            return int(self._graph)

        def reset(self):
            graphs.remove(self)
            device.call("destroying", driver.destroy_graph, self._graph)
            self._pool.users -= 1
            if not self._pool.users:
                dropped.extend(pools.pop(self.pool()).sizes)

    def memory_snapshot():
        return [
            {"segment_pool_id": pool.id, "total_size": nbytes}
            for pool in list(pools.values())
            for nbytes in pool.sizes.values()
        ]

    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        stream=stream,
        ExternalStream=lambda handle, _: handle,
        CUDAGraph=CUDAGraph,
        memory_snapshot=memory_snapshot,
        empty_cache=empty_cache,
    )
    return SimpleNamespace(
        cuda=cuda,
        Tensor=Tensor,
        cat=cat,
        from_dlpack=from_dlpack,
        inference_mode=nullcontext,
        graphs=graphs,
    )
