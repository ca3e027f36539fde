"""Telling users where in their graph an error arose."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress

from runtime.lowlevel import Sizes


def note_place(error: BaseException, node: Hashable, sizes: Sizes) -> None:
    values = ", ".join(f"{size} = {value}" for size, value in sizes.items())
    note = f"It was raised in the graph's node {node!r}" + f", where {values}" * bool(sizes) + "."
    if note not in getattr(error, "__notes__", ()):
        with suppress(Exception):  # a frozen dataclass takes none
            error.add_note(note)
