"""Turning one instance's segments into driver calls, and keeping those calls current.

`memory` is one set of a plan's buffers. A segment is launched by `replay` of a native graph or
through `streams`, and `parts` holds the events and graphs that either needs. `updates` changes
launches when an address or a size does, `recorders` capture libraries' work, and `notes` says in an
error where it arose. It may import `planning`, `passes` and `ir`.
"""
