"""Bounds on what the runtime accepts. Each refusal names the one it ran into."""

MAX_RANK = 8
MAX_ELEMENTS = 1 << 48
MAX_INLINE_COPY = 1 << 20
"""The most bytes that the event loop's thread copies itself. Worker threads copy more."""
MAX_PINNED_RESULT = 64 << 20
MAX_PINNED_RESULTS = 256 << 20
"""The pinned memory in one result, and in all those of a runner that callers hold."""

MAX_WORDS = 500
"""The 8-byte arguments of one launch."""
MAX_KERNEL_OPERATIONS = 20_000
"""Expressions and statements in a kernel, counting a helper's at each call."""
MAX_KERNEL_NESTING = 64
"""Blocks, expressions and helper calls inside one another."""
MAX_VECTOR_LENGTH = 16
"""The longest axis of a buffer that a kernel is specialised on, to use its rows as vectors."""
MAX_PRIVATE_BYTES = 8 << 10
"""An item's private arrays. A GPU sets this much aside for every thread that it can hold."""
MAX_GROUP_PRIVATE_BYTES = 1 << 20
"""Those of all a work group's items, which the host keeps on one thread's stack."""
MAX_GROUP_SIZE = 1024
MAX_LOCAL_BYTES = 48 << 10
"""A work group's local memory, with what its reducers need."""
