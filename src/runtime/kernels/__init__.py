"""The commands that launch kernels.

`kernel` has the decorator, whose `command` checks arguments and makes a `kernel_command`. `fusion`
joins those. `primitives` has `copy`, `fill` and `reduce`, with `reducers` and `axis_reduction`, and
`raw_kernel` takes C++. This folder may import `language` and all that it may, but not `streams`.
"""
