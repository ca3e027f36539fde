"""Wraps generated functions in the headers and the entry point that a back end launches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from runtime.backends.interface import Target

_HEADERS = ("scalars", "functions", "memory", "reducers")


@cache
def _header(name: str) -> str:
    return files("runtime.language.codegen").joinpath("include", f"{name}.hpp").read_text("utf-8")


class Entry:
    """Collects an entry point's parameters, each one word wide, in the order they are asked for."""

    def __init__(self, target: Target, chained: bool) -> None:
        self._gpu = target.thread_blocks
        self._chained = chained and target.thread_blocks
        self._types: list[str] = []

    def word(self, type: str) -> str:
        self._types.append(type)
        return f"w{len(self._types) - 1}"

    def words(self, type: str, count: int, *more: str) -> str:
        return braced(*(self.word(type) for _ in range(count)), *more)

    def pointer(self, type: str, exchanged: bool = False) -> str:
        """Through one that is `exchanged`, a work group's threads may pass values to each other."""
        # A load that is known not to alias could be moved above a barrier, or above the wait for
        # the previous kernel.
        plain = self._chained or (exchanged and self._gpu)
        return self.word(f"{type}*" if plain else f"{type}* __restrict__")

    def grid(self, rank: int) -> str:
        return braced(self.words("i64", rank), self.words("u64", rank))

    def source(
        self, name: str, threads: int, definitions: Sequence[str], launch: str, *arguments: str
    ) -> str:
        """`launch` is the header's function that runs `arguments`, on at most `threads` a block."""
        side = "gpu" if self._gpu else "host"
        headers = [*_HEADERS, f"launch_{side}", *([f"axis_{side}"] * (launch == "launch_axes"))]
        context = "Context" + braced(*map(self.word, ("char*", "u64*", "u64*")))
        parameters = [f"{type} w{number}" for number, type in enumerate(self._types)]
        if self._gpu:
            lines = [
                f'extern "C" __global__ void __launch_bounds__({threads}) {name}(',
                f"    {', '.join(parameters)}) {{",
                *(["  join_chain();"] * self._chained),
                f"  {launch}({', '.join([*arguments, context])});",
                "}",
            ]
        else:
            plain = [type.removesuffix(" __restrict__") for type in self._types]
            words = [f"word<{type}>(words, {number})" for number, type in enumerate(plain)]
            lines = [
                "// A function of its own, because only parameters are trusted not to alias.",
                "static __attribute__((noinline)) int run(",
                f"    u64* cursor, {', '.join(parameters)}) {{",
                f"  return {launch}({', '.join(['cursor', *arguments, context])});",
                "}",
                f'extern "C" int {name}(const char* words, u64* cursor) {{',
                f"  return run({', '.join(['cursor', *words])});",
                "}",
            ]
        namespace = ["namespace anabranch {", "", *definitions, "", "}  // namespace anabranch"]
        return "\n".join(
            [*map(_header, headers), *namespace, "using namespace anabranch;", *lines, ""]
        )


def braced(*items: str) -> str:
    return f"{{{', '.join(items)}}}"
