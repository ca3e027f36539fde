"""Translates a Python function into a typed tree, inlining its helpers.

`translate` is the way in and handles statements, `expressions` and `calls` handle the rest, and
`tree_builder` and `definitions` keep track of variables. `source` finds a function's text.
This folder may import `analysis` and the modules beside it, but not `codegen`.
"""
