"""Showing a graph, a plan or a profiled run to people.

`drawing` makes pictures of DAGs, and `inspection` lists a plan's memory and source. `timings` has
a run's times, which `tracing` prints, `gantt` draws and `perfetto` exports. `stream_map` says which
stream ran each node, and `labels` and `notebook` do the formatting that these share. It may import
`planning`, `passes` and `ir`.
"""
