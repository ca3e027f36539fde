"""Refuses work-group kernels that would mean one thing on the host and another on a GPU.

The host runs the body once a group and loops over its items; a GPU runs it once an item. So a
variable can carry one item's value only within one pass of one item loop, and every thread must
come to the same barriers.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from runtime.language.tree import (
    CONTINUE,
    Apply,
    Barrier,
    Block,
    Combine,
    For,
    If,
    Items,
    Jump,
    Leave,
    Loop,
    Scope,
    Statement,
    Variable,
    expressions,
    operands,
    target,
)

_VARIES = "varies"  # between the threads of a GPU's group
_ITEM = "item"  # comes from some item's value
_STALE = "stale"  # and a barrier has passed since
_CARRIED = "carried"  # comes from an earlier pass of an item loop, which only the host makes
_Marks = frozenset[str | int]
"""Those above, and the ids of the item loops that gave the value."""
_SOURCES: dict[str, _Marks] = {
    "rank_in_group": frozenset([_VARIES]),
    "active_count": frozenset([_VARIES]),
    "active_item": frozenset([_VARIES, _ITEM]),
}
_NONE: _Marks = frozenset()


class Divergence(Exception):
    def __init__(self, statement: Statement, message: str) -> None:
        super().__init__(message)
        self.statement = statement


@dataclass
class _State:
    marks: dict[Variable, _Marks] = field(default_factory=dict)
    gone: frozenset[object] = frozenset()
    """The loops and functions that only some threads have left."""

    def __or__(self, other: _State) -> _State:
        both = {name: marks | other.marks.get(name, _NONE) for name, marks in self.marks.items()}
        return _State(other.marks | both, self.gone | other.gone)


def check_group(body: Block) -> set[int]:
    """Returns the ids of the loops through which all of a group's threads go together."""
    checker = _Checker()
    checker.block(body, _State(), _NONE)
    return {loop for loop, together in checker.together.items() if together}


class _Checker:
    def __init__(self) -> None:
        self.together: dict[int, bool] = {}
        self._items: Items | None = None
        self._open: list[Statement] = []
        """The loops and scopes around the statement in hand."""
        self._jumps: dict[int, _State] = {}

    def block(self, block: Block, state: _State, control: _Marks) -> _State:
        state = _State(dict(state.marks), state.gone)
        for statement in block:
            state = self._statement(statement, state, control)
        return state

    def _statement(self, statement: Statement, state: _State, control: _Marks) -> _State:
        control |= {_VARIES} if state.gone else _NONE
        marks = control | self._read(statement, state)
        if isinstance(statement, Combine) or getattr(statement, "action", "load") != "load":
            if self._items and _CARRIED in marks:
                raise Divergence(statement, "this depends on a value left by the previous item")
            marks |= {_VARIES}
        if isinstance(statement, Items):
            marks |= {_VARIES, _ITEM, id(statement)}
        if variable := target(statement):
            state.marks[variable] = marks
        match statement:
            case Barrier():
                if _VARIES in control:
                    raise Divergence(statement, "not every thread of a group reaches this barrier")
                stale = {name: old | {_STALE} for name, old in state.marks.items() if _ITEM in old}
                state.marks.update(stale)
            case If():
                taken = self.block(statement.body, state, marks)
                return taken | self.block(statement.otherwise, state, marks)
            case Jump() | Leave():
                self._jump(statement, state, control)
                return _State({}, state.gone)
            case For() | Items() | Loop() | Scope():
                return self._nest(statement, state, marks)
        return state

    def _read(self, statement: Statement, state: _State) -> _Marks:
        marks = _NONE
        for each in expressions(*operands(statement)):
            if isinstance(each, Apply):
                marks |= _SOURCES.get(each.operation, _NONE)
            elif isinstance(each, Variable):
                marks |= (held := state.marks.get(each, _NONE))
                loops = {mark for mark in held if isinstance(mark, int)}
                if _STALE in held or (self._items and loops - {id(self._items)}):
                    raise Divergence(
                        statement,
                        f"{each.name.rpartition('_')[0]!r} holds one item's value from before a "
                        "barrier or from another loop over the group: keep it in group.local",
                    )
        return marks

    def _jump(self, jump: Jump | Leave, state: _State, control: _Marks) -> None:
        for outer in reversed(self._open):
            if isinstance(outer, Items) and jump != CONTINUE:
                raise Divergence(jump, "a loop over a group's items cannot end early: use continue")
            if isinstance(jump, Jump) or (isinstance(outer, Scope) and outer.label == jump.label):
                break
        if _VARIES in control:
            state.gone |= {id(outer)}
        self._jumps[id(outer)] = state | self._jumps.get(id(outer), _State())

    def _nest(self, nest: For | Items | Loop | Scope, state: _State, control: _Marks) -> _State:
        items = self._items
        if isinstance(nest, Items):
            if items:
                raise Divergence(nest, "loops over a group's items cannot be nested")
            self._items = nest
        self._open.append(nest)
        while True:
            after = self.block(nest.body, state, control) | self._jumps.pop(id(nest), _State())
            if isinstance(nest, Items):
                own = {name: old for name, old in after.marks.items() if id(nest) in old}
                after.marks.update({name: old | {_CARRIED} for name, old in own.items()})
                after.marks.pop(nest.counter, None)
            if isinstance(nest, Scope) or (after := after | state) == state:
                break
            state = after
        self.together[id(nest)] = _VARIES not in control and not after.gone
        self._open.pop()
        self._items = items
        return _State(after.marks, after.gone - {id(nest)})
