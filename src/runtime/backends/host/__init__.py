"""The host back end: threads stand in for streams, and a C++ compiler builds the kernels.

`device` opens it, `stream` runs launches, `graph` replays DAGs of them, and `compiler` compiles.
`sequence` runs a line of its nodes, and `blas` multiplies matrices. This folder imports only
`backends.interface`, `backends.matrices`, `concurrency`, `errors` and `limits`.
"""
