"""The GPU back ends: one implementation, and a module for each vendor (`cuda`, `hip`).

A vendor fills in the `driver` table. `context` makes its calls, for `stream`, `graph` and `device`.
`arguments` packs a launch, `capture` records other libraries, and `rtc` compiles. `blas`
multiplies matrices, by the calls that `gemm` works out. `cuda_graph` and `cuda_blas` serve only
CUDA, and `rocm`, `code_object`, `hip_graph`, `hip_blas` and `chains` only HIP.
This folder imports only `backends`' `interface`, `matrices` and `cache`, `errors` and `limits`.
"""
