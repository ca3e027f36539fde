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
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from runtime import Buffer, RunCommand
from runtime.lowlevel import Storage
from scheduler.ir.control import Loop

_MAX_MEMBERS = 64  # of one container that are looked at
_MAX_PLACES = 512  # the same, within one variable
_NOT_USERS = "builtins", "networkx", "numpy", "runtime", "scheduler"
_MAX_WRITES = 64  # to one storage that are searched for one that covers a read
_NAME_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST(?!_AND_CLEAR)|DEREF|NAME|GLOBAL|CLOSURE)")


class _Place(NamedTuple):
    """A variable, or an item or attribute of one."""

    name: str
    member: str = ""
    lengths: tuple[int, ...] = ()
    """Of the lists around it. One that grows or shrinks is a work list, and is left alone."""


class RebindingCheck:
    """Compares the variables of the code around a `with` block, at its start and at its end."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._frames = [(frame, frame.f_lasti, _buffers_in(frame)) for frame in _with_frames()]
        held = {each.storage for _, _, buffers in self._frames for each in buffers.values()}
        self._overwritten: dict[Storage, list[Buffer]] = {storage: [] for storage in held}
        # The reads that may see values from before the pass, each with where the frames stood.
        self._reads: dict[Storage, list[tuple[Buffer, list[int]]]] = {each: [] for each in held}
        self._commands: list[RunCommand] = []
        self._written: set[Storage] = set()
        self._integers = [_integers_in(frame) for frame, _, _ in self._frames]

    def note(self, command: RunCommand) -> None:
        """Call this for each command that is added to the body."""
        for buffer in command.reads:
            done = self._overwritten.get(buffer.storage)
            if done is not None and not any(each.covers(buffer) for each in done[-_MAX_WRITES:]):
                offsets = [frame.f_lasti for frame, _, _ in self._frames]
                self._reads[buffer.storage].append((buffer, offsets))
        for buffer in command.overwrites:
            self._overwritten.get(buffer.storage, []).append(buffer)
        self._commands.append(command)
        self._written.update(buffer.storage for buffer in command.writes)

    def finish(self) -> None:
        """Raises ValueError if a variable was used to carry values out of a pass."""
        for number, (frame, start, before) in enumerate(self._frames):
            for place, new in _buffers_in(frame).items():
                old = before.get(place)
                if old is None or old.same_view(new):
                    continue
                reads = [at[number] for each, at in self._reads[old.storage] if each.overlaps(old)]
                carries = reads and self._carries(frame, start, place.name, old, min(reads))
                if carries and not self._copies_back(old, new):
                    raise ValueError(self._refusal(place.name + place.member))
            for name, value in _integers_in(frame).items():
                changed = self._integers[number].get(name, value) != value
                if changed and _next_access(frame.f_code, name, start)[0] == "LOAD":
                    self._check_not_flipped(name, before)

    def _copies_back(self, old: Buffer, new: Buffer) -> bool:
        """Whether the body has `copy(new, old)`, after which either name has the same values."""
        copies = [(*each.reads, *each.writes) for each in self._commands if each.name == "copy"]
        pairs = [pair for pair in copies if len(pair) == 2 and self._loop.repeat]
        return any(new.same_view(source) and old.same_view(target) for source, target in pairs)

    def _check_not_flipped(self, index: str, held: dict[_Place, Buffer]) -> None:
        """Refuse `step(pair[k], pair[1 - k]); k = 1 - k`: one of two like buffers of a variable is
        read and never written, while the other is written."""
        writes = [buffer for command in self._commands for buffer in command.writes]
        for name in {place.name for place in held} if self._loop.repeat else ():
            storages = {each.storage for place, each in held.items() if place.name == name}
            shapes = {(each.shape, each.dtype) for each in writes if each.storage in storages}
            for read, _ in [read for storage in storages for read in self._reads[storage]]:
                if (
                    (read.shape, read.dtype) in shapes
                    and not read.storage.readonly
                    and not any(map(read.overlaps, writes))
                ):
                    raise ValueError(
                        f"the body of {self._loop.key!r} changes `{index}` while it reads one part "
                        f"of `{name}` and writes another. Its Python runs only once, so every pass "
                        "would use the same two. Copy the result back, or take two steps a pass"
                    )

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
            f"Its Python runs only once, so {effect}. To update it, keep the name and write "
            f"`{name}[...] = new` or add `copy(new, {name})`, or use g.iterate; for a separate "
            "value, use another name"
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


def _variables(frame: FrameType) -> dict[str, Any]:
    globals_used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    return {**globals_used, **frame.f_locals}


def _integers_in(frame: FrameType) -> dict[str, int]:
    return {name: each for name, each in _variables(frame).items() if type(each) in (int, bool)}


def _buffers_in(frame: FrameType) -> dict[_Place, Buffer]:
    """The buffers that its variables are, or hold not far down."""
    found, own_cells = {}, frame.f_code.co_cellvars + frame.f_code.co_freevars
    for name, value in _variables(frame).items():
        held = [(_Place(name), value)]
        for place, each in islice(held, _MAX_PLACES):  # the list grows as it is read
            if issubclass(type(each), Buffer):
                found[place] = each
            elif len(held) < _MAX_PLACES:
                length = len(each) if type(each) in (list, tuple, deque) else 0
                for label, member in islice(_members(each, own_cells), _MAX_MEMBERS):
                    held.append(
                        (_Place(name, place.member + label, (*place.lengths, length)), member)
                    )
    return found


def _members(value: Any, own_cells: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """It asks only for real types and attributes, so as not to wake lazy modules or proxies."""
    kind = type(value)
    if issubclass(kind, list | tuple | deque | dict):
        items = value.items() if issubclass(kind, dict) else enumerate(value)
        yield from ((f"[{key!r}]", each) for key, each in list(islice(items, _MAX_MEMBERS)))
    elif kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not bound yet
                yield from [(f".{name}", cell.cell_contents)] * (name not in own_cells)
    elif not issubclass(kind, type) and kind.__module__.partition(".")[0] not in _NOT_USERS:
        for name, slot in [item for base in kind.__mro__ for item in vars(base).items()]:
            with contextlib.suppress(AttributeError):
                if type(slot) is MemberDescriptorType:
                    yield f".{name}", slot.__get__(value)
        with contextlib.suppress(AttributeError):
            attributes = list(object.__getattribute__(value, "__dict__").items())
            yield from ((f".{name}", each) for name, each in attributes)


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
