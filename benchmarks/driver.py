"""The floor: bare CUDA driver calls, with no library around them."""

import numpy as np

from runtime.backends.gpu.cuda import CudaDevice

SPIN = """extern "C" __global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) continue;
}"""


def _ok(result):
    status, *values = result
    if status:
        raise RuntimeError(f"the driver answered {status!r}")
    return values[0] if values else None


class Spinner:
    """One stream, and a one-block kernel that spins for a number of cycles."""

    def __init__(self, device, cycles):
        if device.policy != "cuda":
            raise RuntimeError("the baselines by hand are written for CUDA")
        from cuda.bindings import driver as cu

        self.cu = cu
        self._context = _ok(cu.cuDevicePrimaryCtxRetain(_ok(cu.cuDeviceGet(device.id))))
        _ok(cu.cuCtxSetCurrent(self._context))
        module = _ok(
            cu.cuModuleLoadData(CudaDevice.compiler_for(device.architecture).compile(SPIN))
        )
        self._function = _ok(cu.cuModuleGetFunction(module, b"spin"))
        self._stream = _ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._event = _ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._cycles = np.array([cycles], "int64")
        self._table = np.array([self._cycles.ctypes.data], "uint64")
        self._arguments = self._table.ctypes.data

    def launch(self):
        cu = self.cu
        cu.cuLaunchKernel(self._function, 1, 1, 1, 32, 1, 1, 0, self._stream, self._arguments, 0)

    def synchronise(self):
        _ok(self.cu.cuStreamSynchronize(self._stream))

    def synchronise_from_any_thread(self):
        self.cu.cuCtxSetCurrent(self._context)
        self.synchronise()

    def record(self):
        self.cu.cuEventRecord(self._event, self._stream)

    def reached(self):
        (status,) = self.cu.cuEventQuery(self._event)
        return status != self.cu.CUresult.CUDA_ERROR_NOT_READY and not _ok([status])

    def graph(self, predecessors):
        """A function that replays this DAG and blocks. The keys come in topological order."""
        cu, nodes = self.cu, {}
        graph, launch = _ok(cu.cuGraphCreate(0)), cu.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.kernelParams = self._function, self._arguments
        launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = 32, 1, 1
        for key, earlier in predecessors.items():
            after = [nodes[each] for each in earlier]
            nodes[key] = _ok(cu.cuGraphAddKernelNode(graph, after or None, len(after), launch))
        executable = _ok(cu.cuGraphInstantiate(graph, 0))

        def replay():
            _ok(cu.cuGraphLaunch(executable, self._stream))
            self.synchronise()

        return replay
