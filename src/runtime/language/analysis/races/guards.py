"""Rearranges the `if`s that test an element and then store to it, so that they can be retried.

`updates` needs the load and the `if` to be in one block, and the store to be the last effect in the
`if`. Neither change here alters what an item does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Set

from runtime.language import tree


def with_plain_guards(body: tree.Block, watched: Set[tree.Memory]) -> tree.Block:
    elements = _computed_from(body, lambda each: each.action == "load" and each.memory in watched)
    tickets = _computed_from(body, lambda each: each.atomic)
    serial = itertools.count()

    def split(guard: tree.If) -> tree.Block:
        """`if t: store; rest` as `if t: store` and then `if t: rest`."""
        for count, each in enumerate(guard.body, 1):
            if isinstance(each, tree.Access) and each.action == "store" and each.memory in watched:
                rest = guard.body[count:]
                if not (rest and _any_order_will_do(rest, tickets)):
                    break
                taken = tree.Variable(f"taken_g{next(serial)}", guard.condition.type)
                halves = tree.If(taken, guard.body[:count], ()), tree.If(taken, rest, ())
                return tree.Assign(taken, guard.condition), *halves
        return (guard,)

    def rearranged(block: tree.Block) -> tree.Block:
        result: list[tree.Statement] = []
        for each in [tree.with_blocks(statement, rearranged) for statement in block]:
            tests = elements.intersection(tree.expressions(*tree.operands(each)))
            if not (isinstance(each, tree.If) and tests and not each.otherwise):
                result.append(each)
            elif result and (first := _first_half_of_and(result[-1], each.condition)):
                result[-1] = tree.If(first.condition, first.body + split(each), first.otherwise)
            else:
                result += split(each)
        return tuple(result)

    return rearranged(body)


def _computed_from(body: tree.Block, chosen: Callable[[tree.Access], bool]) -> set[tree.Expression]:
    """The variables that the results of the chosen accesses flow into."""
    found: set[tree.Expression] = set()
    for each in tree.statements(body):
        match each:
            case tree.Access(target=tree.Variable() as target) if chosen(each):
                found.add(target)
            case tree.Assign(target, value) if not found.isdisjoint(tree.expressions(value)):
                found.add(target)
    return found


def _first_half_of_and(statement: tree.Statement, test: tree.Expression) -> tree.If | None:
    """The statement, if it is the `if a` that `test = a and b` is translated to."""
    match statement:
        case tree.If(otherwise=(tree.Assign(target, tree.Constant(False)),)) if target == test:
            return statement
    return None


def _any_order_will_do(block: tree.Block, tickets: Set[tree.Expression]) -> bool:
    """Whether the items whose updates succeed may then run this in any order.

    `changed[0] = 1` may. `place[0] = i` after `best[0] = x[i]` may not: a worse item could be last.
    `tickets` hold what atomics returned, so an index made from one is the item's own.
    """
    accesses = tree.accesses(block)
    updated = {each.memory for each in accesses if each.action == "load"}
    for each in accesses:
        if each.action == "store" and each.value and each.memory not in updated:
            same_value = isinstance(each.value, tree.Constant | tree.Scalar)
            has_ticket = not tickets.isdisjoint(tree.expressions(*each.indices))
            if not (same_value or has_ticket or each.indices == (tree.Index(0),)):
                return False
    return True
