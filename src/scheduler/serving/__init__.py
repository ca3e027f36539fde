"""Ways to call a plan from a service: many callers in one run, and a stream of runs in order.

A `batcher` gathers concurrent callers' `rows`, if `separation` finds that the graph keeps them
apart. `mapping` feeds a plan from an iterable. This folder may import `execution` and all that it
may, but not `plan`.
"""
