"""Bounds on what the runtime accepts. Each refusal names the one it ran into."""

MAX_RANK = 8
MAX_ELEMENTS = 1 << 48
