"""Refuses a body that hands values on by rebinding a Python name, as `now, then = then, now` does.

The Python in a `with g.loop(...)` block runs once, to add nodes. Every pass then uses the buffers
that the names had that one time, so such a program would silently repeat its first step.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import math
import re
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from runtime import Buffer, RunCommand
from runtime.lowlevel import Storage
from scheduler.ir.control import Loop

_MAX_MEMBERS = 64  # of one container that are looked at
_MAX_WRITES = 64  # to one storage that are searched for one that covers a read
_NAME_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST(?!_AND_CLEAR)|DEREF|NAME|GLOBAL|CLOSURE)")


class _Place(NamedTuple):
    """A variable, or an item or attribute of one."""

    name: str
    member: str = ""
    members: int = 0
    """The length of a container. One that grows or shrinks is a work list, and is left alone."""


class RebindingCheck:
    """Compares the variables of the code around a `with` block, at its start and at its end."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._frames = [(frame, frame.f_lasti, _buffers_in(frame)) for frame in _with_frames()]
        held = {each.storage for _, _, buffers in self._frames for each in buffers.values()}
        self._overwritten: dict[Storage, list[Buffer]] = {storage: [] for storage in held}
        # The reads that may see values from before the pass, each with where the frames stood.
        self._reads: dict[Storage, list[tuple[Buffer, list[int]]]] = {each: [] for each in held}
        self._written: set[Storage] = set()

    def note(self, command: RunCommand) -> None:
        """Call this for each command that is added to the body."""
        for buffer in command.reads:
            done = self._overwritten.get(buffer.storage)
            if done is not None and not any(each.covers(buffer) for each in done[-_MAX_WRITES:]):
                offsets = [frame.f_lasti for frame, _, _ in self._frames]
                self._reads[buffer.storage].append((buffer, offsets))
        for buffer in command.overwrites:
            self._overwritten.get(buffer.storage, []).append(buffer)
        self._written.update(buffer.storage for buffer in command.writes)

    def finish(self) -> None:
        """Raises ValueError if a variable was used to carry values out of a pass."""
        for number, (frame, start, before) in enumerate(self._frames):
            for place, new in _buffers_in(frame).items():
                old = before.get(place)
                if old is None or old.same_view(new):
                    continue
                reads = [at[number] for each, at in self._reads[old.storage] if each.overlaps(old)]
                if reads and self._carries(frame, start, place.name, old, min(reads)):
                    raise ValueError(self._refusal(place.name + place.member))

    def _carries(self, frame: FrameType, start: int, name: str, old: Buffer, read_at: int) -> bool:
        """False if the name is merely reused, and the body reached `old` in some other way."""
        code, loop = frame.f_code, self._loop
        private = name in code.co_varnames and name not in code.co_cellvars
        if loop.repeat:
            tested = any(
                isinstance(e, Buffer) and e.same_view(old) for e in (loop.flag, loop.limit)
            )
            if tested and old.storage not in self._written:
                return True
        elif private and not _is_used_later(code, name, start, frame.f_lasti):
            return False
        verb, offset = _next_access(code, name, start)
        # A function that the body calls can read a global or a closure's variable before the store.
        return verb != "STORE" or (not private and read_at < offset)

    def _refusal(self, name: str) -> str:
        if self._loop.repeat:
            effect = "every pass would use the old one"
        else:
            effect = "later nodes would use the new one even if the body is skipped"
        return (
            f"the body of {self._loop.key!r} reads `{name}` and then binds it to another buffer. "
            f"Its Python runs only once, so {effect}. To update it, keep the name and add "
            f"`copy(new, {name})`; for a separate value, use another name"
        )


def _with_frames() -> Iterator[FrameType]:
    """The frame whose `with` is being entered, and those of any context managers in between."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module != contextlib.__name__ and module.partition(".")[0] != "scheduler":
            yield frame
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                return
        frame = frame.f_back


def _buffers_in(frame: FrameType) -> dict[_Place, Buffer]:
    globals_used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    variables = {**globals_used, **frame.f_locals}
    return {place: each for item in variables.items() for place, each in _places(*item)}


def _places(name: str, value: Any) -> Iterator[tuple[_Place, Buffer]]:
    """The buffer that a variable is, or those that it holds directly.

    It asks only for real types and attributes, so as not to wake lazy modules and other proxies.
    """
    kind, members = type(value), []
    if issubclass(kind, Buffer):
        yield _Place(name), value
    elif issubclass(kind, list | tuple | dict):
        items = value.items() if issubclass(kind, dict) else enumerate(value)
        members, form, count = list(islice(items, _MAX_MEMBERS)), "[{!r}]", len(value)
    else:
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__").items()
            members, form, count = list(islice(attributes, _MAX_MEMBERS)), ".{}", 0
    for key, each in members:
        if issubclass(type(each), Buffer):
            yield _Place(name, form.format(key), count), each


def _next_access(code: CodeType, name: str, start: int) -> tuple[str | None, float]:
    """Whether the first instruction after `start` to use a name is a LOAD or a STORE, and where."""
    for instruction in dis.get_instructions(code):
        if instruction.offset > start:
            # From Python 3.13, one instruction can make two accesses.
            names = instruction.argval
            names = names if isinstance(names, tuple) else (names,)
            for verb, each in zip(_NAME_ACCESS.findall(instruction.opname), names, strict=False):
                if each == name:
                    return verb, instruction.offset
    return None, math.inf


def _is_used_later(code: CodeType, name: str, start: int, end: int) -> bool:
    """Whether the code after a block, or the next turn of a Python loop around it, loads a name."""
    jumps = [each for each in dis.get_instructions(code) if "BACKWARD" in each.opname]
    heads = [jump.argval - 1 for jump in jumps if jump.argval <= start and jump.offset > end]
    return any(_next_access(code, name, offset)[0] == "LOAD" for offset in [end, *heads])
