"""Libraries that only some users need, and that are imported when they are first used."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from runtime.lowlevel import install_hint


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    """Wraps imports, so that a failure says how to get the library."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{error}: {install_hint(extra)}", name=error.name) from error
