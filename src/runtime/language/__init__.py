"""The kernel compiler: a Python function becomes a typed tree, and the tree becomes C++.

    frontend/   Python's syntax tree -> `tree.Tree`, for one set of argument types
    analysis/   the tree -> a `Summary` of what it touches, and faster forms of it
    codegen/    summaries -> a C++ program and the layout of its arguments

They build on `types`, `tree`, `intervals` and `operations`. Kernels call `intrinsics` and `random`.
This folder may import `model`, `backends.interface`, `errors` and `limits`. It uses no device.
"""
