"""Translates a Python function into a typed tree, inlining its helpers.

`translate` is the way in. It builds on `statements`, `expressions` and `calls`, and they on
`tree_builder` and `definitions`, which keep track of variables, and on `checks`, which has the
run-time errors. `source` finds a function's text, and `outside` the values of its other names.
This folder may import `analysis` and the modules beside it, but not `codegen`.
"""
