"""A launch's arguments, which are all 8-byte words, and the entry point that receives them.

`_arrange` alone says which word goes where. It is given descriptions of the words to
declare the entry point's parameters, and their values to pack a launch.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Collection, Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from runtime.language.codegen.emit import stored_type, value_type
from runtime.language.codegen.launch import LaunchModel
from runtime.language.codegen.launch.geometry import NO_TAILS, LaunchCall, Tails
from runtime.language.types import Type
from runtime.model.command import CONTEXT, Start

WORDS_PER_REDUCER = 8
"""What a reducer counts for against the limit. It takes one word, but also scarce shared memory."""
ALL_UNCHECKED, THREAD_PER_ITEM, USE_STRIPS, NEEDS_ITEMS = 1, 2, 4, 8
"""The flags of an `IndexSpace`, which memory.hpp and found.hpp describe."""
EMPTY_EXTENT = 0xFFFFFFFF
"""The status code of a launch that `NEEDS_ITEMS`, and finds on the device that it has none."""

_COMPLEX_TYPE = re.compile(r"\bc(64|128)\b|to_complex")
_View = tuple[Any, Sequence[Any], Sequence[Any], bool]
"""A buffer's address, shape and strides, and whether its last stride is known to be 1."""


Known: TypeAlias = int | Literal["short"] | None
"""What code may assume of a word: its value, that it is from 0 to `SHORT`, or nothing."""
SHORT = 2**31 - 1


class Word(NamedTuple):
    """One parameter of an entry point."""

    member: str
    """The declaration of the member of `Work` that it initialises. Empty for the index space."""
    type: str = "i64"
    format: str = "q"
    cast: str = ""
    length: int | None = None
    """If it holds a capacity, which of the `length` members points at the true value."""
    role: Literal["", "length", "interior", "flags"] = ""
    """With `length`: it is that pointer, or the index space's word of that name."""
    is_shape: bool = False
    """Whether it is a length or a stride, or follows from those, as a launch's geometry does."""
    known: Known = None


class FoundLengths(NamedTuple):
    """Which of a program's arguments are lengths found on the device.

    There are `total` of those. Each other entry is the number of one, or None.
    """

    total: int
    extent: int | None
    buffers: tuple[int | None, ...]
    """For the first axis of each."""
    scalars: tuple[int | None, ...]


class BufferParameter(NamedTuple):
    """One buffer of a program. A `private` one is kept in a register and takes no words."""

    type: Type
    ndim: int
    unit_stride: bool
    private: bool = False


def grid_words(lengths: Sequence[int]) -> list[int]:
    """A `Grid` in memory.hpp. Words are signed, so 2^64 - 1 is written as -1."""
    return [*lengths, *[0xFFFFFFFFFFFFFFFF // each if each > 1 else -1 for each in lengths]]


def space_words(extent: Sequence[int], box: Sequence[int], grain: int, flags: int) -> list[int]:
    """An `IndexSpace` in memory.hpp."""
    return [*grid_words(extent), *box, grain, flags]


def _arrange(
    space: list[Any], views: Sequence[_View], scalars: list[Any], results: list[Any]
) -> list[Any]:
    words = space.copy()
    for address, shape, strides, unit_stride in views:
        words.append(address)
        words += shape
        words += strides[:-1] if unit_stride else strides
    return words + scalars + results


@cache
def most_buffer_words(ndim: int) -> int:
    return len(_arrange([], [(0, [0] * ndim, [0] * ndim, False)], [], []))


def _index_space(rank: int, length: int | None) -> list[Word]:
    words = [Word("", is_shape=True) for _ in space_words([0] * rank, [0] * 2 * rank, 0, 0)]
    if length is not None:
        words[0] = first = Word("", length=length)
        words[-2 - rank], words[-1] = first._replace(role="interior"), first._replace(role="flags")
    return words


def _scalar_words(name: str, type: Type, length: int | None) -> list[Word]:
    member = f"{value_type(type)} {name}"
    if type.kind == "c":  # its two float64 parts are packed as one value
        return [Word(member, "f64", each, value_type(type.part)) for each in ("16s", "")]
    if type.kind == "f" and type.size < 8:  # a GPU is slow to convert from float64
        return [Word(member, "u64", "f4x", "float_in")]
    word, format = ("f64", "d") if type.kind == "f" else ("i64", "Q" if type.kind == "u" else "q")
    return [Word(member, word, format, value_type(type), length)]


class ArgumentLayout:
    """The words of a kernel program: its index space, buffers, scalars and reducers' results,
    and then the addresses of any lengths that are found on the device."""

    def __init__(
        self,
        rank: int,
        buffers: Sequence[BufferParameter],
        written: Collection[int],
        scalars: Sequence[Type],
        results: Sequence[Type],
        found: FoundLengths | None = None,
        lengths: Collection[int] = (),
    ) -> None:
        """`lengths` are the numbers of the scalars that hold the length of an axis."""
        found = found or FoundLengths(0, None, (None,) * len(buffers), (None,) * len(scalars))
        views: list[_View] = []
        for number, (type, ndim, unit_stride, private) in enumerate(buffers):
            if not private:
                element = "const " * (number not in written) + stored_type(type)
                member = f"View<{element}, {ndim}, {str(unit_stride).lower()}> buffer{number}"
                axes = [Word(member, is_shape=True)] * ndim
                shape = [Word(member, length=found.buffers[number], is_shape=True), *axes][:ndim]
                views.append((Word(member, f"{element}*"), shape, axes, unit_stride))
        space = _index_space(rank, found.extent)
        numbers = [
            word._replace(is_shape=k in lengths)
            for k, type in enumerate(scalars)
            for word in _scalar_words(f"scalar{k}", type, found.scalars[k])
        ]
        pointers = [f"{stored_type(type)}*" for type in results]
        outputs = [Word(f"{type} result{k}", type) for k, type in enumerate(pointers)]
        outputs += [
            Word(f"const i64* length{k}", "const i64*", length=k, role="length")
            for k in range(found.total)
        ]
        self.words: list[Word] = _arrange(space, views, numbers, outputs)
        self._struct = struct.Struct("<" + "".join(word.format for word in self.words))
        self.common_words = len(space) + CONTEXT.size // 8
        """The words that fused kernels have in common."""
        self.own_words = len(numbers) + WORDS_PER_REDUCER * len(results) + found.total
        """What its scalars, reducers and found lengths count for against the limit."""
        buffer_words = len(self.words) - len(space) - len(numbers) - len(outputs)
        self.total_words = self.common_words + self.own_words + buffer_words

    def pack(
        self, space: list[int], views: Sequence[_View], scalars: list[Any], results: list[int]
    ) -> bytes:
        """`views` are of the buffers that are not private. `results` are the addresses of the
        reducers' results, and then of the found lengths."""
        return self._struct.pack(*_arrange(space, views, scalars, results))


@cache
def header(name: str, package: str = "runtime.language.codegen") -> str:
    return files(package).joinpath("include", f"{name}.hpp").read_text("utf-8")


def _true_value(word: Word, name: str, lengths: dict[int | None, str]) -> str:
    """What the parameter `name` stands for. `lengths` has the names of the lengths' pointers."""
    if isinstance(word.known, int):
        return f"{word.known}ll"
    if word.known == "short":
        return f"i64({name} & {SHORT}ll)"
    if word.length is None or word.role in ("length", "flags"):
        return name
    if word.role == "interior":
        return f"found_interior({lengths[word.length]}, w0, {name})"
    return f"found_length({lengths[word.length]}, {name})"


class Stage(NamedTuple):
    """The code of one launch, short of the function that the driver calls."""

    headers: list[str]
    definitions: list[str]
    call: LaunchCall

    def source(self, model: LaunchModel, name: str, start: Start, tails: Tails = NO_TAILS) -> str:
        """The whole program, whose entry point is `name`."""
        lines = ["namespace anabranch {", "", *self.definitions, "", "}"]
        entry = model.entry_point(name, self.call, start, tails)
        headers = map(header, dict.fromkeys(self.headers))
        return "\n".join([*headers, *lines, "using namespace anabranch;", *entry, ""])


class EntryPoint(NamedTuple):
    """Calls `launch`, a function in the headers, with a `space` and a `Work` made of `words`."""

    launch: str
    space: str
    words: Sequence[Word]
    threads: int
    grouped: bool = False
    resident: int = 0
    """If not 0, how many blocks a GPU's processor must have the registers for."""

    def stage(self, model: LaunchModel, definitions: list[str], methods: list[str]) -> Stage:
        """The `definitions`, a `Work` with these `methods`, and this call."""
        types: list[str] = []
        values = {}
        lengths = {w.length: f"w{k}" for k, w in enumerate(self.words) if w.role == "length"}
        for member, words in groupby(self.words, lambda word: word.member):
            fields = []
            for word in words:
                type = word.type
                shared = self.grouped and not type.startswith("const")
                restrict = type.endswith("*") and model.may_restrict(shared)
                fields.append(f"{word.cast}({_true_value(word, f'w{len(types)}', lengths)})")
                types.append(type + " __restrict__" * restrict)
            values[member] = f"{{{', '.join(fields)}}}"
        space, context = values.pop(""), ", ".join(f"w{len(types) + k}" for k in range(3))
        context = f"{{{context}}}"
        for number, word in enumerate(self.words):
            if word.role == "flags":
                context = f"check_items({context}, {lengths[word.length]}, w{number})"
        launch = self.launch
        call = f"{self.space}{space}, Work{{{', '.join(values.values())}}}, {context}"
        if lengths:
            call = f"[&](auto... cursor) AB_FOUND_LAMBDA {{ return {launch}(cursor..., {call}); }}"
            launch = "with_lengths"
        types += "char*", "u64*", "u64*"
        headers = ["scalars", "functions", *["functions_host"] * (model.side == "host")]
        headers += "memory", "reducers", f"atomics_{model.side}", f"launch_{model.side}"
        work = [f"  {line}" for line in (*(f"{member};" for member in values), *methods)]
        headers += ["complex"] * any(map(_COMPLEX_TYPE.search, (*definitions, *work)))
        headers += [f"axis_{model.side}"] * (self.launch == "launch_axes")
        headers += ["found"] * bool(lengths)
        bounds = f"{self.threads}, {self.resident}" if self.resident else str(self.threads)
        definitions = [*definitions, "struct Work {", *work, "};"]
        return Stage(headers, definitions, LaunchCall(types, launch, call, bounds))
