"""A graph as plain data, which passes transform.

A `snapshot` is a `dag` of commands with its inputs and outputs. `storage` has the kinds of buffer
that a graph declares, `control` its loops and conditions, and `rebinding` the check that a loop's
body means what its Python suggests. It imports nothing else of the scheduler.
"""
