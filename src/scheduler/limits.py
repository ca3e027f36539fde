"""Bounds on graphs and plans. Each refusal names the one it ran into."""

MAX_NODES = 1_000_000
MAX_NESTING = 32
MAX_STREAMS = 256
MAX_INSTANCES = 1024
MAX_WAITING = 65_536
