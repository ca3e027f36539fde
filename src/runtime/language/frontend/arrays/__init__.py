"""Arrays in a kernel: rows and slices of buffers, private arrays and lists.

`views` subscripts them and reaches their elements, `copies` assigns to many elements at once, and
`vectors` does arithmetic and reductions. All of it becomes loads, stores and operations on numbers,
so the analyses know nothing of views. This folder builds on `values` and `tree_builder`.
"""
