"""Simplifies a kernel for the items away from its edges.

Wherever it can, this assumes that an index is in range, a clamp idle or an edge test passed, and
notes the assumption. Each launch then works out the box of items for which all of them hold. A poor
guess only shrinks that box: the items outside it run the kernel as written.
"""

from __future__ import annotations

from dataclasses import replace

from runtime.language.analysis.integer_flow import Known, Path, Walker, length
from runtime.language.analysis.linear import Linear, Varying
from runtime.language.operations import COMPARISONS, cast, constant
from runtime.language.tree import Access, Apply, Block, Constant, Scalar
from runtime.language.types import INT, INT64
from runtime.limits import MAX_RANK

_RIM = 16  # a constant up to this marks the near edge, and a greater one the far edge


def interior(body: Block, axis: int | None = None) -> tuple[Block, frozenset[Linear]]:
    """The simpler body, and the forms that must not be negative; each has at most one axis.

    Given an `axis`, it assumes nothing about the others.
    """
    walker = _Interior(axis)
    simplified, _ = walker.block(body, Path())
    return simplified, frozenset(walker.limits | walker.exact)


def _axes(form: Linear) -> list[Varying]:
    return [symbol for symbol in form.varying if symbol.number < MAX_RANK]


class _Interior(Walker):
    def __init__(self, axis: int | None) -> None:
        super().__init__()
        self._axis = axis
        self.limits: set[Linear] = set()

    def _assume(self, *forms: Linear) -> bool:
        """Take all of them not to be negative, unless that would leave next to no items."""
        limits = []
        for form in forms:
            limit = self.lowest(form)
            if limit is None or len(limit.varying) > 1:
                return False
            if self._axis is not None and limit.varying not in ([], [Varying(self._axis)]):
                return False
            if len(limit.terms) == len(limit.varying):
                slope = sum(weight for _, weight in limit.terms)
                if limit.constant + slope * _RIM < 0 and slope <= 0:
                    return False
                if slope >= 0 and limit.constant >= 0:
                    continue
            limits.append(limit)
        self.limits.update(limits)
        return True

    def access(self, access: Access, indices: list[Linear | None], path: Path) -> Access:
        forms = [form for form in indices if form]
        room = [length(access.memory, axis) - 1 - form for axis, form in enumerate(forms)]
        settled = len(forms) == len(indices) and self._assume(*forms, *room)
        return replace(access, site=None) if settled else access

    def operation(self, apply: Apply, forms: list[Linear | None], path: Path) -> Known:
        name, operands = apply.operation, apply.operands
        truth: bool | None = None
        match forms:
            case [Linear(constant=value, terms=terms), *_] if apply.operands[0].type.kind == "b":
                if name == "select" and not terms:
                    return Known(operands[1], forms[1]) if value else Known(operands[2], forms[2])
                if name in ("not", "cast") and not terms and apply.type.kind == "b":
                    truth = bool(value) == (name == "cast")
            case [Linear() as left, Linear() as right] if bool(_axes(left)) != bool(_axes(right)):
                place = int(bool(_axes(right)))
                moving, still = (right, left) if place else (left, right)
                if name in COMPARISONS:
                    truth = self._edge_test(name, left, right, moving, still)
                elif apply.type in (INT, INT64) and self._idle(name, place, moving, still):
                    return Known(operands[place], moving)
        if truth is None:
            return Known(apply, None)
        settled = cast(constant(truth), apply.type)
        return Known(settled, Linear(int(truth)) if isinstance(settled, Constant) else None)

    def _idle(self, name: str, place: int, moving: Linear, still: Linear) -> bool:
        """Whether a clamp, or the wrap of a neighbour's index, can be taken to change nothing."""
        if name in ("pick_lesser", "minimum"):
            return self._assume(still - moving)
        if name in ("pick_greater", "maximum"):
            return self._assume(moving - still)
        neighbour = moving.constant or len(moving.terms) > 1
        wraps = name == "remainder" and place == 0 and neighbour and abs(moving.constant) <= _RIM
        return bool(wraps) and self._assume(moving, still - 1 - moving)

    def _edge_test(
        self, name: str, left: Linear, right: Linear, moving: Linear, still: Linear
    ) -> bool | None:
        """The outcome of comparing the index with an edge, on the side where most items lie."""
        symbols = [symbol for symbol, _ in still.terms]
        bare = len(moving.terms) == len(symbols) == 1 and not (still.constant or moving.constant)
        if bare and isinstance(symbols[0], Scalar) and symbols[0].axis is None:
            return None  # a scalar argument may be either edge
        near = not symbols and still.constant <= _RIM
        rising = near == (moving.weight(_axes(moving)[0]) > 0)
        sign = 1 if rising == (moving is left) else -1  # that of left - right, for most items
        outcome = bool(COMPARISONS[name](sign, 0))
        strict = COMPARISONS[name](0, 0) != outcome
        return outcome if self._assume((left - right) * sign - strict) else None
