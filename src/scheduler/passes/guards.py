"""The table through which a failed kernel stops the kernels that depend on it.

Each guarded launch has an entry: a flag, a count, and that many other entries. A launch that fails,
or finds its flag set, sets the flags of those others. Tasks and raw kernels cannot be skipped, so
they have no entry, and a failure passes straight to the launches after them.
"""

from __future__ import annotations

from collections.abc import Hashable

from scheduler.ir.control import LoopTest
from scheduler.ir.dag import Dag, map_bodies, simplify, successors


def guard_links(dag: Dag) -> dict[Hashable, list[Hashable]]:
    """For each node that needs an entry, the nodes whose flags it sets. A loop's flag ends it."""
    links: dict[Hashable, list[Hashable]] = {}
    _link(dag, [], links)
    return links


def _link(dag: Dag, exits: list[Hashable], links: dict[Hashable, list[Hashable]]) -> None:
    """`exits` are the flags to set for a failure that reaches the end of `dag`."""
    at_risk: list[bool] = []  # whether each node can fail, or follows one that can
    for _, command, after, _ in dag:
        at_risk.append(bool(command and command.can_halt) or any(at_risk[e] for e in after))
    following = successors(dag)
    flags: list[list[Hashable]] = [[] for _ in dag]  # to set for a failure before each node
    for index in reversed(range(len(dag))):
        key, command, _, _ = node = dag[index]
        if not at_risk[index]:
            continue
        later = [flag for each in following[index] for flag in flags[each]]
        later = list(dict.fromkeys(later)) if following[index] else exits
        if node.nested:
            # A loop's tests fail when they find its flag set, which passes the failure on.
            links[key], links[node.nested.entry], flags[index] = [], later, [key]
            _link(node.nested.body, [key, *later], links)
        else:
            flags[index] = [key] if command and command.guardable else later
            if command and (command.guardable or command.can_halt):
                links[key] = later


def move_loop_tests_last(dag: Dag) -> Dag:
    """Have each loop decide on another pass only once it knows whether this one has failed."""
    dag = map_bodies(dag, move_loop_tests_last)
    tests = {i: node for i, node in enumerate(dag) if isinstance(node.command, LoopTest)}
    others = [node._replace(command=None) if i in tests else node for i, node in enumerate(dag)]
    if not any(node.command.can_halt for node in others if node.command):
        return dag
    everything = tuple(range(len(dag)))
    return simplify(others + [test._replace(after=everything) for test in tests.values()])
