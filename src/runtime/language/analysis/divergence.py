"""Refuses work-group kernels that would mean one thing on the host and another on a GPU.

The host runs the body once a group and loops over its items; a GPU runs it once an item. So every
thread must come to the same barriers. A variable that takes an item's value from one loop over the
group to another is *per item*: the host keeps a copy for each item, as a GPU's threads do.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.language import tree
from runtime.limits import MAX_GROUP_PRIVATE_BYTES

# What the checker records about each value.
_VARIES = "varies"  # it differs between the threads of a group on a GPU
_ITEM = "item"  # it is computed from one item's value
_STALE = "stale"  # it is an item's value from before a barrier
_CARRIED = "carried"  # it comes from the previous item, which only the host's loop has
_DEVICE = "device"  # it depends on `group.is_device`
_Holder = tree.Variable | tree.Memory
_Marks = frozenset[object]
"""Those above, the ids of the loops over items that computed it, and the elements it came from."""
_SOURCES: dict[str, _Marks] = {
    "rank_in_group": frozenset([_VARIES]),
    "is_device": frozenset([_DEVICE]),
    "active_count": frozenset([_VARIES]),
    "active_item": frozenset([_VARIES, _ITEM]),
}
_NONE: _Marks = frozenset()
_IDEMPOTENT = ("Min", "Max", *tree.ARG_RULES)


class Divergence(Exception):
    def __init__(self, statement: tree.Statement, message: str) -> None:
        super().__init__(message)
        self.statement = statement


@dataclass
class _State:
    marks: dict[_Holder, _Marks] = field(default_factory=dict)
    left_early: frozenset[object] = frozenset()
    """The loops and functions that only some threads have left."""

    def __or__(self, other: _State) -> _State:
        changed = self.marks.items() - other.marks.items()
        both = {name: marks | other.marks.get(name, _NONE) for name, marks in changed}
        return _State(other.marks | both, self.left_early | other.left_early)


class GroupFacts(NamedTuple):
    uniform: frozenset[int] = frozenset()
    """The ids of the loops that all threads iterate equally."""
    per_item: frozenset[_Holder] = frozenset()
    problem: Divergence | None = None


def group_facts(kernel: tree.Tree) -> GroupFacts:
    totals = {each.position for each in kernel.reductions if each.rule not in _IDEMPOTENT}
    loops = [each for each in tree.statements(kernel.body) if isinstance(each, tree.ForItems)]
    stores = [e for loop in loops for e in tree.accesses(loop.body) if e.action != "load"]
    per_item: set[_Holder] = {each.memory for each in stores if each.memory.space == "private"}
    while True:
        checker = _Checker(totals, frozenset(per_item))
        checker.block(kernel.body, _State(), _NONE)
        if not checker.crossing:
            break
        per_item |= checker.crossing
    each_item = sum(e.nbytes if isinstance(e, tree.Memory) else e.type.size for e in per_item)
    if each_item * (kernel.group_size or 1) > MAX_GROUP_PRIVATE_BYTES:
        checker.refuse(
            stores[0] if stores else loops[0],
            f"a group's items exceed the limit of {MAX_GROUP_PRIVATE_BYTES:,} bytes for their "
            "private arrays together: use smaller groups",
        )
    uniform = frozenset(loop for loop, equal in checker.uniform.items() if equal)
    return GroupFacts(uniform, frozenset(per_item), checker.problem)


def _holder(statement: tree.Statement) -> _Holder | None:
    """The variable or the private array that it changes."""
    if isinstance(statement, tree.Access) and statement.action == "store":
        return statement.memory if statement.memory.space == "private" else None
    return tree.target(statement)


class _Checker:
    def __init__(self, totals: set[int], per_item: frozenset[_Holder]) -> None:
        """`totals` are the positions of the reducers for which a repeated value counts again."""
        self._totals, self._per_item = totals, per_item
        self.uniform: dict[int, bool] = {}
        self.crossing: set[_Holder] = set()
        """What must be per item too. Until there are none, `problem` may be a false alarm."""
        self.problem: Divergence | None = None
        self._items: tree.ForItems | None = None
        self._open: list[tree.Statement] = []
        """The loops and labelled blocks around the current statement."""
        self._jumps: dict[int, _State] = {}

    def refuse(self, statement: tree.Statement, message: str) -> None:
        self.problem = self.problem or Divergence(statement, message)

    def block(self, block: tree.Block, state: _State, control: _Marks) -> _State:
        state = _State(dict(state.marks), state.left_early)
        for statement in block:
            state = self._statement(statement, state, control)
        return state

    def _statement(self, statement: tree.Statement, state: _State, control: _Marks) -> _State:
        control |= {_VARIES} if state.left_early else _NONE
        marks = control | self._read(statement, state)
        holder, effect = _holder(statement), tree.is_effect(statement)
        if self._items and _CARRIED in marks and (effect or holder in self._per_item):
            self.refuse(statement, "this depends on a value left by the previous item")
        if not self._items and marks & {_VARIES, _DEVICE} and holder in self._per_item:
            self.refuse(
                statement, "this sets only some items' values: do it in a loop over the group"
            )
        if effect:
            if not marks & {_VARIES, _DEVICE} and self._accumulates(statement, marks):
                self.refuse(
                    statement,
                    "a GPU would do this once for each thread of a group, and the host only once: "
                    "put it under `if group.rank_in_group == 0`, or in a loop over the group",
                )
            marks |= {_VARIES}
        elif isinstance(statement, tree.Access):
            marks |= {(statement.memory, statement.indices)}
        if isinstance(statement, tree.ForItems):
            marks |= {_VARIES, _ITEM, id(statement)}
        if holder:  # a store leaves the rest of an array as it was
            kept = state.marks.get(holder, _NONE) if isinstance(holder, tree.Memory) else _NONE
            state.marks[holder] = marks | kept
        match statement:
            case tree.Barrier():
                if _VARIES in control:
                    self.refuse(statement, "not every thread of a group reaches this barrier")
                stale = {name: old | {_STALE} for name, old in state.marks.items() if _ITEM in old}
                state.marks.update(stale)
            case tree.If():
                taken = self.block(statement.body, state, marks)
                return taken | self.block(statement.otherwise, state, marks)
            case tree.Jump() | tree.Leave():
                self._jump(statement, state, control)
                return _State({}, state.left_early)
            case tree.For() | tree.ForItems() | tree.While() | tree.Labelled():
                return self._nest(statement, state, marks)
        return state

    def _accumulates(self, statement: tree.Statement, marks: _Marks) -> bool:
        if isinstance(statement, tree.Access):
            updates = statement.action == "store" and (statement.memory, statement.indices) in marks
            return updates or statement.action == "atomic_add"
        return isinstance(statement, tree.Combine) and statement.position in self._totals

    def _read(self, statement: tree.Statement, state: _State) -> _Marks:
        marks = _NONE
        for each in tree.expressions(*tree.operands(statement)):
            if isinstance(each, tree.Apply):
                marks |= _SOURCES.get(each.operation, _NONE)
            elif isinstance(each, tree.Variable):
                marks |= self._held(each, statement, state)
        if isinstance(statement, tree.Access) and statement.action == "load":
            marks |= self._held(statement.memory, statement, state)
        return marks

    def _held(self, holder: _Holder, reader: tree.Statement, state: _State) -> _Marks:
        marks = state.marks.get(holder, _NONE)
        loops = {mark for mark in marks if isinstance(mark, int)}
        if self._items and holder in self._per_item:
            return marks - loops - {_STALE, _CARRIED}
        of_array = (
            _CARRIED in marks and isinstance(holder, tree.Variable) and holder.role == "array"
        )
        if self._items and (_STALE in marks or of_array or loops - {id(self._items)}):
            self.crossing.add(holder)
            return marks - loops - {_STALE}
        if _STALE in marks or (_ITEM in marks and holder in self._per_item):
            name = holder.name.rpartition("_")[0] if isinstance(holder, tree.Variable) else ""
            self.refuse(
                reader,
                f"{name or holder.name!r} holds one item's value, which has no meaning here: "
                "use it in a loop over the group, or keep it in group.local",
            )
        return marks

    def _jump(self, jump: tree.Jump | tree.Leave, state: _State, control: _Marks) -> None:
        for outer in reversed(self._open):
            if isinstance(outer, tree.ForItems) and jump != tree.CONTINUE:
                self.refuse(jump, "a loop over a group's items cannot end early: use continue")
            labelled = isinstance(outer, tree.Labelled) and jump == tree.Leave(outer.label)
            if labelled or isinstance(jump, tree.Jump):
                break
        if _VARIES in control:
            state.left_early |= {id(outer)}
        self._jumps[id(outer)] = state | self._jumps.get(id(outer), _State())

    def _nest(self, nest: tree.AnyLoop | tree.Labelled, state: _State, control: _Marks) -> _State:
        items = self._items
        if isinstance(nest, tree.ForItems):
            if items:
                self.refuse(nest, "loops over a group's items cannot be nested")
            self._items = nest
        self._open.append(nest)
        while True:
            after = self.block(nest.body, state, control)
            after |= (jumped := self._jumps.pop(id(nest), _State()))
            if isinstance(nest, tree.ForItems):
                own = {name: old for name, old in after.marks.items() if id(nest) in old}
                after.marks.update({name: old | {_CARRIED} for name, old in own.items()})
                for each in tree.assigned((nest,)):
                    if each.role == "temporary":
                        after.marks.pop(each, None)
            if isinstance(nest, tree.Labelled) or (after := after | state) == state:
                break
            state = after
        self.uniform[id(nest)] = _VARIES not in control and not after.left_early
        self._open.pop()
        self._items = items
        marks = jumped.marks if isinstance(nest, tree.While) else after.marks  # it ends by a jump
        return _State(marks, after.left_early - {id(nest)})
