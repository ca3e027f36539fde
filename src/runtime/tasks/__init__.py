"""The commands that call other people's code: users' functions, PyTorch, CuPy and the BLAS.

`tasks` has `host_task` and `stream_task`, and `host_copies` moves a host task's buffers.
`library_tasks` has `torch_task` and `cupy_task`, and `libraries` looks after those two libraries.
`products` call the device's BLAS. `recording` captures any of them for a replay, and `weights`
finds the tensors that a recording reads. This folder may import every other of the runtime.
"""
