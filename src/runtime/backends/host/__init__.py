"""The host back end: threads stand in for streams, and a C++ compiler builds the kernels.

This folder imports only `backends.interface`, `concurrency`, `errors` and `limits`.
"""
