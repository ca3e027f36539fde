"""Simplifies a kernel for its interior: the items that are away from the edges of the extent.

It assumes that an index is in range, that a clamp changes nothing, or that an edge test goes the
usual way, and records each assumption. A launch computes the box of items for which all of them
hold. The rest are the boundary, and run the kernel as written, so a poor guess only costs time.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from runtime.language.analysis.integer_flow import Evaluated, IntegerFlow, PathState
from runtime.language.analysis.linear import Linear, Varying
from runtime.language.operations import COMPARISONS, cast, constant
from runtime.language.tree import Access, Apply, Block, Require, Scalar
from runtime.limits import MAX_RANK

_MAX_BOUNDARY = 16  # an index compared with a constant up to this is testing for the low edge


def interior(
    body: Block, proved: Collection[int], axis: int | None = None
) -> tuple[Block, frozenset[Linear]]:
    """The simplified body, and its assumptions: forms in at most one axis that are not negative.

    It leaves out each `Require` that is `proved`.
    With an `axis`, it assumes nothing about the other axes.
    """
    walker = _Simplifier(proved, axis)
    simplified, _ = walker.block(body, PathState())
    return simplified, frozenset(walker.limits | walker.scalar_limits)


def _axes(form: Linear) -> list[Varying]:
    return [symbol for symbol in form.varying if symbol.number < MAX_RANK]


class _Simplifier(IntegerFlow):
    def __init__(self, proved: Collection[int], axis: int | None) -> None:
        super().__init__()
        self._proved, self._axis = proved, axis
        self.limits: set[Linear] = set()

    def _assume(self, *forms: Linear) -> bool:
        """Assume that no form is negative, and return True, unless few items would satisfy that."""
        limits = []
        for form in forms:
            limit = self.lowest(form)
            if limit is None or len(limit.varying) > 1:
                return False
            if self._axis is not None and limit.varying not in ([], [Varying(self._axis)]):
                return False
            if len(limit.terms) == len(limit.varying):
                slope = sum(weight for _, weight in limit.terms)
                if limit.constant + slope * _MAX_BOUNDARY < 0 and slope <= 0:
                    return False
                if slope >= 0 and limit.constant >= 0:
                    continue
            limits.append(limit)
        self.limits.update(limits)
        return True

    def access(self, access: Access, indices: list[Linear | None], path: PathState) -> Access:
        if not access.check:
            return access
        indices, lengths = self.in_doubt(access, indices)
        forms = [form for form in indices if form]
        room = [n - 1 - form for n, form in zip(lengths, forms, strict=False)]
        in_range = len(forms) == len(indices) and self._assume(*forms, *room)
        return replace(access, check=None) if in_range else access

    def require(self, require: Require, path: PathState) -> Block:
        return () if require.check in self._proved else super().require(require, path)

    def operation(self, apply: Apply, forms: list[Linear | None], path: PathState) -> Evaluated:
        name, operands = apply.operation, apply.operands
        truth: bool | None = None
        match forms:
            case [Linear(constant=value, terms=terms), *_] if apply.operands[0].type.kind == "b":
                if name == "select" and not terms:
                    return (
                        Evaluated(operands[1], forms[1])
                        if value
                        else Evaluated(operands[2], forms[2])
                    )
                if name in ("not", "cast") and not terms and apply.type.kind == "b":
                    truth = bool(value) == (name == "cast")
            case [Linear() as left, Linear() as right] if bool(_axes(left)) != bool(_axes(right)):
                place = int(bool(_axes(right)))
                varying, fixed = (right, left) if place else (left, right)
                if name in COMPARISONS:
                    truth = self._edge_test(name, left, right, varying, fixed)
                elif apply.type.signed_64 and self._has_no_effect(name, place, varying, fixed):
                    return Evaluated(operands[place], varying)
        if truth is None:
            return Evaluated(apply, None)
        return Evaluated(cast(constant(truth), apply.type), Linear(int(truth)))

    def _has_no_effect(self, name: str, place: int, varying: Linear, fixed: Linear) -> bool:
        """Try to assume that a clamp, or the `%` in `(i + 1) % n`, returns `varying` unchanged."""
        if name in ("pick_lesser", "minimum"):
            return self._assume(fixed - varying)
        if name in ("pick_greater", "maximum"):
            return self._assume(varying - fixed)
        neighbour = varying.constant or len(varying.terms) > 1
        wraps = (
            name == "remainder"
            and place == 0
            and neighbour
            and abs(varying.constant) <= _MAX_BOUNDARY
        )
        return bool(wraps) and self._assume(varying, fixed - 1 - varying)

    def _edge_test(
        self, name: str, left: Linear, right: Linear, varying: Linear, fixed: Linear
    ) -> bool | None:
        """The outcome of comparing the index with an edge, on the side where most items lie."""
        symbols = [symbol for symbol, _ in fixed.terms]
        bare = len(varying.terms) == len(symbols) == 1 and not (fixed.constant or varying.constant)
        if bare and isinstance(symbols[0], Scalar) and symbols[0].axis is None:
            return None  # a scalar argument may be either edge
        near = not symbols and fixed.constant <= _MAX_BOUNDARY
        rising = near == (varying.weight(_axes(varying)[0]) > 0)
        sign = 1 if rising == (varying is left) else -1  # that of left - right, for most items
        outcome = bool(COMPARISONS[name].function(sign, 0))
        strict = COMPARISONS[name].function(0, 0) != outcome
        return outcome if self._assume((left - right) * sign - strict) else None
