"""A launch that goes on to run one-item kernels, its tails, which would each cost a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from runtime.backends.interface import Target
from runtime.kernels.kernel_command import KernelCommand
from runtime.language.codegen.tailed_program import TailedProgram
from runtime.model.command import Bound, LaunchCommand
from runtime.model.size import Size, Sizes
from runtime.model.storage import Storage


class TailedCommand(LaunchCommand):
    """Each tail has a `CONTEXT` of its own, so it fails, and is stopped, just as its launch would.

    The tails run in order. They come after all of the main kernel if it `ends_in_one_thread`, and
    otherwise beside it. None may have a reducer or a found length.
    """

    opaque, guardable = False, True

    def __init__(self, main: KernelCommand, tails: Sequence[KernelCommand]) -> None:
        self._main, self._tails = main, tails
        self.program = TailedProgram(main.program, tuple([each.program for each in tails]))
        self.name = "+".join([each.name for each in (main, *tails)])
        self.reads = tuple([buffer for each in (main, *tails) for buffer in each.reads])
        self.writes = tuple([buffer for each in (main, *tails) for buffer in each.writes])

    @property
    def variables(self) -> frozenset[Size]:
        return self._main.variables.union(*[each.variables for each in self._tails])

    def cost(self, sizes: Sizes) -> float | None:
        costs = [each.cost(sizes) for each in (self._main, *self._tails)]
        return None if None in costs else sum(filter(None, costs))

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        (blocks, _, _), block, words, _ = self._main.bind(target, address, sizes)
        first = b"".join([each.bind(target, address, sizes).words for each in self._tails])
        spare = not self._main.ends_in_one_thread(target)  # a block for the tails, with no items
        return Bound((blocks + spare, 1, 1), block, first + words)
