"""The GPU back ends: one implementation, and a module for each vendor (`cuda`, `hip`).

A vendor fills in the `driver` table. `context` makes its calls, for `stream`, `graph` and `device`.
`arguments` packs a launch, `capture` records other libraries, and `rtc` compiles. `cuda_graph`
serves only CUDA, and `rocm`, `code_object`, `hip_graph` and `chains` only HIP.
This folder imports only `backends.interface`, `backends.cache`, `errors` and `limits`.
"""
