"""How keys, times and streams read in tables and pictures."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

_MAX_NAME = 60
_MAX_NAMES = 6
# Light enough for black text, with neighbours that differ in lightness as well as in hue.
_COLOURS = (
    *("#9ecae9", "#ffbf79", "#a1d99b", "#d6b4e3", "#f2dc6b"),
    *("#83cfc6", "#fbb4c4", "#d8b5a5", "#b5bdf0", "#cfdc8a"),
)
ACCENT = "#c0272d"
INK = "#333333"


def name(key: Hashable, room: int = _MAX_NAME) -> str:
    """One printable line of at most `room` characters."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(key))
    return text if len(text) <= room else text[: room - 1] + "…"


def names(keys: Sequence[Hashable]) -> list[str]:
    """The names of a few keys, or of the first and last of many."""
    if len(keys) <= _MAX_NAMES:
        return [name(key) for key in keys]
    return [name(keys[0]), name(keys[1]), f"{len(keys) - 3} more", name(keys[-1])]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit in which times up to this one read best, and how many of it make a second."""
    return ("s", 1) if seconds >= 2 else ("ms", 1e3) if seconds >= 2e-3 else ("µs", 1e6)


def colour(stream: int) -> str:
    return _COLOURS[stream % len(_COLOURS)]


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Lines of columns, each aligned as its "<" or ">" says."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = "  ".join(f"{{:{side}{width}}}" for side, width in zip(alignments, widths, strict=True))
    return [cells.format(*row).rstrip() for row in rows]
