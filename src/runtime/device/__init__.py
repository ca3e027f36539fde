"""What users hold: a runner, and its queues and arrays.

From the bottom up: `resources` is all that an open runner owns, and `queue` submits commands.
`host_command` is its interface to those that call Python. `transfer` copies values, with `values`
to convert them and `staging` for pinned memory, and `stacking` gathers rows. `interop` shares them,
through `dlpack`. `array` and `runner` are the public classes over all that.
It may import every other folder of the runtime but `tasks`.
"""
