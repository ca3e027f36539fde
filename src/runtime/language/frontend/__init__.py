"""Translates a Python function into a typed tree, inlining its helpers.

`translate` is the way in. It builds on `loops`, `statements` and `expressions`, and those on
`calls/` for built-in functions, `variables` and `definitions` for names, and `arrays/` for rows and
private arrays. They all emit through `tree_builder`, with the run-time errors in `checks`, and
pass around the `values` that expressions stand for. `source` finds a function's text, `outside`
the values of its other names, and `advice` what to write in place of what is refused.
This folder may import `analysis` and the modules beside it, but not `codegen`.
"""
