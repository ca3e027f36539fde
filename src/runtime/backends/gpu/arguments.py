"""How the words of a launch reach a GPU function."""

from __future__ import annotations

from array import array
from typing import Any

from runtime.backends.gpu.driver import Driver
from runtime.backends.interface import Launch
from runtime.errors import KernelError
from runtime.limits import MAX_WORDS

WORD = 8
_MOST_PARAMETERS = MAX_WORDS + 1  # a plan may add a gate


class Arguments:
    """Memory for one launch's words, and the table of their addresses that a driver takes.

    A driver copies the arguments before it returns, so another launch may overwrite `words`.
    It reads as many bytes as a parameter has, which are the low ones of its word.
    """

    __slots__ = ("_addresses", "address", "table", "words")

    def __init__(self, driver: Driver, words: bytes = bytes(_MOST_PARAMETERS * WORD)) -> None:
        packed = array("B", words + bytes(WORD))  # an empty one would have no address
        start, length = packed.buffer_info()
        self._addresses = array("Q", range(start, start + length, WORD))
        self.words, self.address = memoryview(packed), self._addresses.buffer_info()[0]
        self.table = driver.wrap_table(self.address)


class GpuFunction:
    """A loaded kernel. `lengths` holds the sizes in bytes that its words may have."""

    __slots__ = ("_narrow", "lengths", "name", "native")

    def __init__(self, name: str, native: Any, sizes: list[int] | None) -> None:
        self.name = name
        self.native = native
        fewest, most = (0, _MOST_PARAMETERS) if sizes is None else (len(sizes), len(sizes))
        if most > _MOST_PARAMETERS:
            raise KernelError(f"kernel {name} has {most} parameters; the limit is {MAX_WORDS}")
        for position, size in enumerate(sizes or (), 1):
            if size > WORD:
                raise KernelError(
                    f"parameter {position} of kernel {name} has {size} bytes; "
                    f"pass anything larger than {WORD} through a buffer"
                )
        self.lengths = frozenset(range(fewest * WORD, most * WORD + 1, WORD))
        self._narrow = [(place, size) for place, size in enumerate(sizes or ()) if size < WORD]

    def check(self, launch: Launch) -> None:
        """Refuse what would crash the driver, overflow in its bindings, or be cut short."""
        if len(launch.words) not in self.lengths:
            bound = "at most " if len(self.lengths) > 1 else ""
            raise KernelError(
                f"kernel {self.name} takes {bound}{max(self.lengths) // WORD} arguments, "
                f"but was given {len(launch.words) // WORD}"
            )
        for place, size in self._narrow:
            # Only zeros, or the sign bits of a negative integer, may lie beyond the parameter.
            word = int.from_bytes(launch.words[place * WORD :][:WORD], "little", signed=True)
            if not -(1 << 8 * size - 1) <= word < 1 << 8 * size:
                raise KernelError(
                    f"parameter {place + 1} of kernel {self.name} has {size} bytes, and its "
                    "argument does not fit; pass a NumPy scalar of its type, such as np.float32(x)"
                )
        numbers = *launch.grid, *launch.block, launch.shared
        if min(numbers) < 0 or max(numbers) >> 32:
            raise KernelError(f"{self.describe(launch)} cannot be launched")

    def describe(self, launch: Launch) -> str:
        return (
            f"kernel {self.name} with grid {launch.grid}, block {launch.block} "
            f"and {launch.shared} bytes of dynamic shared memory"
        )
