"""Streams, events, memory and kernels as awaitables."""
