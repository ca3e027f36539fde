"""Refuses work-group kernels that would mean one thing on the host and another on a GPU.

The host runs the body once a group and loops over its items; a GPU runs it once an item. So a
variable can carry one item's value only within one pass of one item loop, and every thread must
come to the same barriers.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from runtime.language import tree

# What the checker records about each value.
_VARIES = "varies"  # it differs between the threads of a group on a GPU
_ITEM = "item"  # it is computed from one item's value
_STALE = "stale"  # it is an item's value from before a barrier
_CARRIED = "carried"  # it comes from the previous item, which only the host's loop has
_DEVICE = "device"  # it depends on `group.is_device`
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
    marks: dict[tree.Variable, _Marks] = field(default_factory=dict)
    left_early: frozenset[object] = frozenset()
    """The loops and functions that only some threads have left."""

    def __or__(self, other: _State) -> _State:
        both = {name: marks | other.marks.get(name, _NONE) for name, marks in self.marks.items()}
        return _State(other.marks | both, self.left_early | other.left_early)


def check_group(kernel: tree.Tree) -> set[int]:
    """Raise `Divergence`, or return the ids of the loops that all threads iterate equally."""
    checker = _Checker({e.position for e in kernel.reductions if e.rule not in _IDEMPOTENT})
    checker.block(kernel.body, _State(), _NONE)
    return {loop for loop, uniform in checker.uniform.items() if uniform}


class _Checker:
    def __init__(self, totals: set[int]) -> None:
        """`totals` are the positions of the reducers for which a repeated value counts again."""
        self._totals = totals
        self.uniform: dict[int, bool] = {}
        self._items: tree.ForItems | None = None
        self._open: list[tree.Statement] = []
        """The loops and labelled blocks around the current statement."""
        self._jumps: dict[int, _State] = {}

    def block(self, block: tree.Block, state: _State, control: _Marks) -> _State:
        state = _State(dict(state.marks), state.left_early)
        for statement in block:
            state = self._statement(statement, state, control)
        return state

    def _statement(self, statement: tree.Statement, state: _State, control: _Marks) -> _State:
        control |= {_VARIES} if state.left_early else _NONE
        marks = control | self._read(statement, state)
        if isinstance(statement, tree.Combine) or getattr(statement, "action", "load") != "load":
            if self._items and _CARRIED in marks:
                raise Divergence(statement, "this depends on a value left by the previous item")
            if not marks & {_VARIES, _DEVICE} and self._accumulates(statement, marks):
                raise Divergence(
                    statement,
                    "a GPU would do this once for each thread of a group, and the host only once: "
                    "put it under `if group.rank_in_group == 0`, or in a loop over the group",
                )
            marks |= {_VARIES}
        elif isinstance(statement, tree.Access):
            marks |= {(statement.memory, statement.indices)}
        if isinstance(statement, tree.ForItems):
            marks |= {_VARIES, _ITEM, id(statement)}
        if variable := tree.target(statement):
            state.marks[variable] = marks
        match statement:
            case tree.Barrier():
                if _VARIES in control:
                    raise Divergence(statement, "not every thread of a group reaches this barrier")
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
                marks |= (held := state.marks.get(each, _NONE))
                loops = {mark for mark in held if isinstance(mark, int)}
                if _STALE in held or (self._items and loops - {id(self._items)}):
                    raise Divergence(
                        statement,
                        f"{each.name.rpartition('_')[0]!r} holds one item's value from before a "
                        "barrier or from another loop over the group: keep it in group.local",
                    )
        return marks

    def _jump(self, jump: tree.Jump | tree.Leave, state: _State, control: _Marks) -> None:
        for outer in reversed(self._open):
            if isinstance(outer, tree.ForItems) and jump != tree.CONTINUE:
                raise Divergence(jump, "a loop over a group's items cannot end early: use continue")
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
                raise Divergence(nest, "loops over a group's items cannot be nested")
            self._items = nest
        self._open.append(nest)
        while True:
            after = self.block(nest.body, state, control)
            after |= (jumped := self._jumps.pop(id(nest), _State()))
            if isinstance(nest, tree.ForItems):
                own = {name: old for name, old in after.marks.items() if id(nest) in old}
                after.marks.update({name: old | {_CARRIED} for name, old in own.items()})
                after.marks.pop(nest.counter, None)
            if isinstance(nest, tree.Labelled) or (after := after | state) == state:
                break
            state = after
        self.uniform[id(nest)] = _VARIES not in control and not after.left_early
        self._open.pop()
        self._items = items
        marks = jumped.marks if isinstance(nest, tree.While) else after.marks  # it ends by a jump
        return _State(marks, after.left_early - {id(nest)})
