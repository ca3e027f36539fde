"""The two launch models: blocks of threads on a GPU, and chunks of vectorised loops on the host.

Each says how a launch is divided and writes its entry point. The division fixes a reduction's order
of folding, so with reducers it depends only on the number of items and on the device.
"""

from __future__ import annotations

from functools import cache

from runtime.backends.interface import Target
from runtime.language.codegen.launch.host_chunks import HostChunks
from runtime.language.codegen.launch.thread_blocks import ThreadBlocks

LaunchModel = ThreadBlocks | HostChunks


def launch_model(target: Target, crowding: int = 1) -> LaunchModel:
    """`crowding` is the number of launches of this size among which the device is shared."""
    return _model(target.thread_blocks, target.processors // crowding or 1)


@cache
def _model(thread_blocks: bool, processors: int) -> LaunchModel:
    return ThreadBlocks(processors) if thread_blocks else HostChunks()
