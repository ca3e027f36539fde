"""Finds each read-modify-write of one element, and rewrites those that must be atomic.

An update is a load, and a run of statements that ends by storing to the same element and has no
other effect. A sum becomes `atomic_add`. Anything else is retried until a compare-and-swap finds
that the element still holds the value that was read.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from runtime.language import tree
from runtime.language.operations import cast
from runtime.language.types import BOOL, Type

_MOST_COPIES = 4  # assignments between the load and a sum's store that depend on the old value


@dataclass(frozen=True, eq=False)
class Update:
    load: tree.Access
    old: tree.Variable
    steps: tree.Block
    """From the first statement that needs the old value to the one that holds the store."""
    accesses: frozenset[int]
    """The ids of `load` and of the other accesses to its element in `steps`."""


def find_updates(block: tree.Block, elements: Mapping[int, object]) -> Iterator[Update]:
    """`elements` is by the id of each access that matters, and is equal for the same element."""
    taken: set[int] = set()
    for position, statement in enumerate(block):
        if id(statement) in taken:
            continue
        if isinstance(statement, tree.Access) and id(statement) in elements:
            update = _update(statement, block[position + 1 :], elements)
            if update and taken.isdisjoint(map(id, update.steps)):
                taken.update(map(id, update.steps))
                yield update
        for inner in tree.blocks(statement):
            yield from find_updates(inner, elements)


def _update(load: tree.Access, rest: tree.Block, elements: Mapping[int, object]) -> Update | None:
    if load.action != "load" or load.target is None:
        return None
    steps: list[tree.Statement] = []
    own = [load]
    for statement in rest:
        inside, accesses = list(tree.statements((statement,))), tree.accesses((statement,))
        same = [e for e in accesses if elements.get(id(e)) == elements[id(load)] and not e.atomic]
        writes = [e for e in accesses if e.action != "load" and not any(e is s for s in same)]
        if tree.jumps_out((statement,)) or tree.Barrier() in inside:
            return None
        if not (steps or same or load.target in tree.mentioned((statement,))):
            # The load can move down past this, unless that could change what it reads.
            if any(each.memory == load.memory for each in writes):
                return None
            continue
        if writes or any(isinstance(each, tree.Combine | tree.Steer) for each in inside):
            return None
        steps.append(statement)
        own += same
        if any(each.action == "store" for each in same):
            update = Update(load, load.target, tuple(steps), frozenset(map(id, own)))
            # Each part of a complex number is added to by itself, so its old value may be torn.
            plain_sum = len(steps) == 1 and _sum(update, load)
            return update if load.memory.type.kind != "c" or plain_sum else None
    return None


def made_atomic(kernel: tree.Tree, updates: Collection[Update]) -> tree.Tree:
    serial = itertools.count()

    def variable(type: Type) -> tree.Variable:
        return tree.Variable(f"update_u{next(serial)}", type)

    uses = Counter(e for e in tree.evaluated(kernel.body) if isinstance(e, tree.Variable))
    changes: dict[int, tree.Block] = {}
    for update in updates:
        indices = tuple(variable(each.type) for each in update.load.indices)
        changes[id(update.load)] = tuple(map(tree.Assign, indices, update.load.indices))
        changes |= dict.fromkeys(map(id, update.steps), ())
        place = replace(update.load, indices=indices)
        changes[id(update.steps[0])] = _sum(update, place) or _retried(
            update, place, variable, uses
        )
    return replace(kernel, body=tree.replaced(kernel.body, changes))


def _sum(update: Update, place: tree.Access) -> tree.Block | None:
    """As an `atomic_add`, if the update only adds something that does not depend on the element."""
    *steps, store = update.steps
    targets = list(map(tree.target, steps))
    if len(update.accesses) > 2 or not isinstance(store, tree.Access) or store.value is None:
        return None
    # Those that depend on the old value move after the addition, and the others stay before it.
    derived: dict[tree.Expression, tree.Expression] = {update.old: update.old}
    before, after = [], []
    for number, step in enumerate(steps):
        read = set(tree.expressions(*tree.operands(step)))
        if tree.blocks(step) or read & set(targets[number:]) or targets[number] in targets[:number]:
            return None
        if read.isdisjoint(derived):
            before.append(step)
        elif isinstance(step, tree.Assign) and len(derived) <= _MOST_COPIES:
            derived[step.target] = tree.substituted(step.value, derived)
            after.append(step)
        else:
            return None
    amount = _amount(tree.substituted(store.value, derived), update.old)
    if amount is None or update.old in tree.expressions(amount):
        return None
    return (*before, replace(place, action="atomic_add", value=amount), *after)


def _amount(new: tree.Expression, old: tree.Variable) -> tree.Expression | None:
    """What `new` adds to `old`, if `atomic_add` can do that."""

    def uncast(value: tree.Expression) -> tree.Expression:
        match value:
            case tree.Apply("cast", (inner,)) if alike(inner.type):
                return uncast(inner)
        return value

    def alike(type: Type) -> bool:
        return type.size >= old.type.size >= 4 and type.integral == old.type.integral

    match uncast(new):
        case tree.Apply("add", (first, second)) if old in (uncast(first), uncast(second)):
            amount = second if uncast(first) == old else first
        case tree.Apply("subtract", (first, second), type) if uncast(first) == old:
            amount = tree.Apply("negative", (second,), type)
        case tree.Apply("multiply_add", (first, second, last), type) if uncast(last) == old:
            amount = tree.Apply("multiply", (first, second), type)
        case _:
            return None
    return cast(amount, old.type) if alike(amount.type) else None


def _retried(
    update: Update,
    place: tree.Access,
    variable: Callable[[Type], tree.Variable],
    uses: Counter[tree.Variable],
) -> tree.Block:
    """As a compare-and-swap loop, whose steps work on a variable in place of the element."""
    element, done = variable(update.old.type), variable(BOOL)
    changes: dict[int, tree.Block] = {}
    for each in tree.accesses(update.steps):
        if id(each) in update.accesses:
            changes[id(each)] = (tree.Assign(each.target or element, each.value or element),)
    # A retry must first undo what the last attempt assigned, wherever that could be seen.
    fresh, inside = set[tree.Expression](), Counter(tree.evaluated(update.steps))
    exposed = set(_exposed(update.steps, fresh))
    kept = [
        each
        for each in tree.assigned(update.steps)
        if each in exposed or (each not in fresh and uses[each] > inside[each])
    ]
    saved = [variable(each.type) for each in kept]
    attempt = (
        *map(tree.Assign, kept, saved),
        replace(place, action="atomic_load"),
        tree.Assign(element, update.old),
        *tree.replaced(update.steps, changes),
        replace(place, action="atomic_replace", value=element, expected=update.old, target=done),
        tree.If(done, (tree.BREAK,), ()),
    )
    return (*map(tree.Assign, saved, kept), tree.While(attempt))


def _exposed(block: tree.Block, fresh: set[tree.Expression]) -> Iterator[tree.Expression]:
    """What it may read before assigning. `fresh` gains the variables that it is sure to assign."""
    for each in block:
        yield from set(tree.expressions(*tree.operands(each))) - fresh
        if target := tree.target(each):
            fresh.add(target)
        ends = [fresh.copy() for _ in tree.blocks(each)]
        for inner, end in zip(tree.blocks(each), ends, strict=True):
            yield from _exposed(inner, end)
        if isinstance(each, tree.If):
            fresh |= ends[0] & ends[1]
