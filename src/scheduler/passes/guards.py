"""The table through which a failed kernel stops the kernels that depend on it.

Each guarded launch has an entry: a flag, a count, and that many other entries. A launch that fails,
or finds its flag set, sets the flags of those others. Commands that are not ours to skip have no
entry, and the failure passes round them.
"""

from __future__ import annotations

from collections.abc import Hashable

from runtime import LaunchCommand
from scheduler.ir.control import Conditional, Test
from scheduler.ir.dag import Dag, simplify, successors


def guard_links(dag: Dag) -> dict[Hashable, list[Hashable]]:
    """For each node that needs an entry, the nodes whose flags it sets. A loop's flag ends it."""
    links: dict[Hashable, list[Hashable]] = {}
    _link(dag, [], links)
    return links


def _link(dag: Dag, exits: list[Hashable], links: dict[Hashable, list[Hashable]]) -> None:
    """`exits` are the flags to set for a failure that reaches the end of `dag`."""
    risky: list[bool] = []
    for _, command, after, _ in dag:
        risky.append(
            isinstance(command, Conditional | Test)
            or bool(command and command.may_fail)
            or any(risky[e] for e in after)
        )
    following = successors(dag)
    flags: list[list[Hashable]] = [[] for _ in dag]  # to set for a failure before each node
    for index in reversed(range(len(dag))):
        key, command, _, _ = dag[index]
        if not risky[index]:
            continue
        later = [flag for each in following[index] for flag in flags[each]]
        later = list(dict.fromkeys(later)) if following[index] else exits
        if isinstance(command, Conditional):
            # Its tests fail when they find its flag set, which passes the failure on.
            links[key], links[command.test], flags[index] = [], later, [key]
            _link(command.body, [key, *later], links)
        elif isinstance(command, LaunchCommand) and not command.opaque:
            links[key], flags[index] = later, [key]
        else:
            flags[index] = later
            if isinstance(command, Test):  # it may fail, but is never skipped: it must answer
                links[key] = later


def test_last(dag: Dag) -> Dag:
    """Have each loop decide on another pass only once it knows whether this one has failed."""
    result = []
    for node in dag:
        if isinstance(node.command, Conditional):
            node = node._replace(command=node.command.with_body(test_last(node.command.body)))
        result.append(node._replace(command=None) if isinstance(node.command, Test) else node)
    tests = [node for node in dag if isinstance(node.command, Test)]
    return simplify(result + [test._replace(after=tuple(range(len(dag)))) for test in tests])
