"""What a `for` loop can run over, besides a range by itself and a work group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from runtime.language.frontend import checks
from runtime.language.frontend.arrays import views
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import Value, Values
from runtime.language.intervals import interval
from runtime.language.operations import apply_operator, constant, extreme
from runtime.language.tree import Constant, Expression
from runtime.language.types import Refusal


class Items(NamedTuple):
    length: Expression
    at: Callable[[Expression], Value]
    """Emits what gets the item at a position below `length`."""
    unrolled: int | None = None
    """If it takes from a tuple, the most items that it has. Its positions must be constants."""
    at_end: tuple[checks.Requirement, ...] = ()
    """What must hold if the loop takes all of the items."""


def of_tuple(values: Values) -> Items:
    return Items(constant(len(values)), lambda k: values[int(interval(k)[0])], len(values))


def of_range(builder: TreeBuilder, start: Expression, stop: Expression, step: Expression) -> Items:
    def at(k: Expression) -> Value:
        moved = k if step == views.ONE else apply_operator("multiply", k, step)
        return moved if start == views.ZERO else apply_operator("add", start, moved)

    return Items(builder.saved(views.range_length(start, stop, step)), at)


def enumerated(items: Items, start: Expression) -> Items:
    def at(k: Expression) -> Value:
        return k if start == views.ZERO else apply_operator("add", start, k), items.at(k)

    return items._replace(at=at)


def backwards(builder: TreeBuilder, items: Items) -> Items:
    if items.unrolled is not None and not isinstance(items.length, Constant):
        raise Refusal("reverse each of the things that are zipped, and not the zip")
    last = builder.saved(apply_operator("subtract", items.length, views.ONE))
    return items._replace(at=lambda k: items.at(apply_operator("subtract", last, k)))


def zipped(builder: TreeBuilder, parts: Sequence[Items], strict: bool) -> Items:
    if not parts:
        raise Refusal("zip needs something to run over")
    lengths = list(dict.fromkeys(each.length for each in parts))
    at_end = [each for part in parts for each in part.at_end]
    for other in lengths[1:] if strict else ():
        at_end += checks.equal_lengths(lengths[0], other, "zipped different lengths")
    return Items(
        builder.saved(reduce(partial(extreme, "lesser"), lengths)),
        lambda k: tuple(each.at(k) for each in parts),
        min((each.unrolled for each in parts if each.unrolled is not None), default=None),
        tuple(at_end),
    )
