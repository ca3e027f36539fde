"""Recognises a `while` loop that can never end, because nothing that it tests changes."""

from __future__ import annotations

from runtime.language import tree


def repeats_forever(body: tree.Block) -> bool:
    """Whether every iteration takes the same path, so that one which does not exit never will."""
    writes = any(
        isinstance(each, tree.Barrier) or (isinstance(each, tree.Access) and each.action != "load")
        for each in tree.statements(body)
    )
    return _same_path(body, set(tree.assigned(body)), writes)


def _same_path(block: tree.Block, changing: set[tree.Variable], writes: bool) -> bool:
    """`changing` has the variables that may differ between iterations, and is kept up to date."""

    def changes(*roots: tree.Expression) -> bool:
        return not changing.isdisjoint(
            each for each in tree.expressions(*roots) if isinstance(each, tree.Variable)
        )

    for statement in block:
        match statement:
            case tree.Assign(target=target, value=value):
                (changing.add if changes(value) else changing.discard)(target)
            case tree.Access(target=loaded, indices=indices):
                if changes(*indices):  # an index out of range would end it
                    return False
                if loaded:
                    (changing.add if writes else changing.discard)(loaded)
            case tree.If() | tree.For() | tree.Require() if changes(*tree.operands(statement)):
                return False
            case tree.If():
                other = changing.copy()
                arms = (statement.body, changing), (statement.otherwise, other)
                if not all(_same_path(*arm, writes) for arm in arms):
                    return False
                changing |= other
            case tree.For() | tree.ForItems() | tree.While() | tree.Labelled():
                changing.update(tree.assigned((statement,)))
                if not _same_path(statement.body, changing.copy(), writes):
                    return False
    return True
