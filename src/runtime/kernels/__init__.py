"""The commands that launch kernels.

`kernel` has the decorator. Its `command` checks its `arguments`, picks a `specialisation` and makes
a `kernel_command`, and `fusion` joins those. `primitives` has `copy`, `fill` and `reduce`, with
`reducers` and `axis_reduction`. `raw_kernel` takes C++, and `raw_signature` checks its arguments.
`fused_reduction` joins a kernel to the reduction along axes that reads its result, and
`short_product` lets a GPU's matrix product be that kernel. `axis_walk` cuts all those into tiles.
`tails` adds one-item kernels to a launch, and `fixing` compiles a launch's shapes in.
This folder may import `language` and all that it may, but not `streams`.
"""
