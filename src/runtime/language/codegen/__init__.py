"""Generates C++ against the headers in `include/`.

`emit` writes one kernel's functions and `program` joins kernels into one launch. `arguments` lays
out that launch's words, and `launch` has all that differs between a GPU and the host.
`strips` and `host_work` choose the shape of the host's loops. `axis_program` writes a reduction
along axes, and `fused_axis_program` one with a kernel inside. `tailed_program` has a launch go on
to run one-item kernels.
This folder may import `analysis` and the modules beside it, but not `frontend`.
"""
