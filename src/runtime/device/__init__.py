"""What users hold: a runner, its queues and arrays, and the tasks that call their own code.

From the bottom up: `resources` is all that an open runner owns, and `queue` submits commands.
`transfer` copies values, with `values` to convert them and `staging` for pinned memory. `interop`
shares them, through `dlpack`. `tasks` and `library_tasks` are the commands that call users' code;
`host_command` is their interface, `recording` captures one, `libraries` looks after PyTorch and
CuPy, `weights` finds the tensors that a recording reads, and `host_copies` moves a host task's.
`products` are commands of the same kind that call the device's BLAS. `array` and `runner` are the
public classes over all that. It may import every other folder of the runtime.
"""
