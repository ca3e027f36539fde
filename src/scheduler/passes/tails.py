"""Fold one-item kernels, and loops' tests, into launches that happen anyway, as their tails.

A tail runs in the thread that stores its launch's reductions, or else in a spare block beside the
launch. It keeps its own key, status and guard, so a plan folds them after it has placed those.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

import networkx as nx

from runtime import RunCommand, Size
from runtime.lowlevel import MAX_WORDS, KernelCommand, Sizes, TailedCommand, Target
from scheduler.ir.control import Conditional, LoopTest
from scheduler.ir.dag import Ancestry, Dag, Node, contract, simplify, successors

_MAX_TAILS = 4
_MAX_COST = 256  # operations; what follows a launch waits for its tails too
_MAX_PROGRAMS = 16  # each different set of a kernel and its tails costs a compile
_MAX_SEARCHED = 64  # nodes in a loop's body, for launches to run beside


class WithTails(RunCommand):
    opaque, guardable = False, True

    def __init__(self, nodes: Dag) -> None:
        self._commands = commands = [cast(RunCommand, node.command) for node in nodes]
        self.main = cast(KernelCommand, commands[0])
        self.name = "+".join([each.name for each in commands])
        self.tails = tuple([node.key for node in nodes[1:]])
        self.reads = tuple([buffer for each in commands for buffer in each.reads])
        self.writes = tuple([buffer for each in commands for buffer in each.writes])

    @property
    def variables(self) -> frozenset[Size]:
        return self.as_launch().variables

    def cost(self, sizes: Sizes) -> float | None:
        return self.main.cost(sizes)

    def as_launch(self, condition: int | None = None) -> TailedCommand:
        tails = [cast(KernelCommand, each.as_launch(condition)) for each in self._commands[1:]]
        return TailedCommand(self.main, tails)


def can_be_tail(command: RunCommand | None) -> bool:
    if isinstance(command, LoopTest):
        return not command.as_launch().lengths
    if not (command and command.fusable):
        return False
    kernel = cast(KernelCommand, command)
    if kernel.shape.count(1) < len(kernel.shape) or kernel.results or kernel.lengths:
        return False
    return (cost := kernel.cost({})) is not None and cost <= _MAX_COST


def fold_tails(dag: Dag, target: Target) -> Dag:
    programs: set[Hashable] = set()

    def fold(dag: Dag, repeats: bool, handover: Hashable) -> Dag:
        dag = [
            node._replace(
                command=block.with_body(
                    fold(block.body, block.loop.repeat, block.handover and block.handover.key)
                )
            )
            if isinstance(block := node.command, Conditional)
            else node
            for node in dag
        ]
        return _Folding(
            dag, target, programs, repeats and len(dag) <= _MAX_SEARCHED, handover
        ).result()

    return fold(dag, False, None)


class _Folding:
    """Finds a launch for each tail, such that no other launch has more to wait for.

    A tail joins only a launch that already follows, or holds, all that the tail follows. So every
    edge into a group is one that its launch had or implied, and no cycle can form.
    """

    def __init__(
        self, dag: Dag, target: Target, programs: set[Hashable], search: bool, handover: Hashable
    ) -> None:
        self._dag, self._target, self._programs = dag, target, programs
        self._search, self._handover = search, handover
        self._small = [can_be_tail(node.command) for node in dag]
        self._home = list(range(len(dag)))
        self._groups = {index: [index] for index in self._home}

    def result(self) -> Dag:
        dag, home, groups = self._dag, self._home, self._groups
        if not any(self._small):
            return dag
        self._precedes, self._following = Ancestry(dag).surely_precedes, successors(dag)
        for index in [index for index, small in enumerate(self._small) if small]:
            for host in self._hosts(index):
                if self._may_run_in(index, host) and self._has_room([*groups[host], index]):
                    groups[host] += groups.pop(index)
                    home[index] = host
                    break
        if len(groups) == len(dag):
            return dag
        order: nx.DiGraph[int] = nx.DiGraph()
        order.add_nodes_from(groups)
        order.add_edges_from(
            (home[earlier], home[index])
            for index, node in enumerate(dag)
            for earlier in node.after
            if home[earlier] != home[index]
        )
        ordered = map(groups.__getitem__, nx.lexicographical_topological_sort(order))
        return simplify(contract(dag, ordered, _joined))

    def _hosts(self, index: int) -> list[int]:
        """The launches to try, best first. A spare block delays nothing, where a last one does."""
        dag = self._dag
        hosts = [self._home[each] for each in dag[index].after]
        if not hosts and len(later := self._following[index]) == 1:
            hosts = [self._home[each] for each in dag[later[0]].after if each != index]
        if self._search:
            others = [k for k in self._groups if not self._small[k]]
            hosts += [k for k in others if self._delays_nothing(index, k)]
        usable = [k for k in hosts if self._can_host(dag[k], dag[index])]
        return sorted(usable, key=self._ends_in_one_thread)

    def _can_host(self, host: Node, tail: Node) -> bool:
        if not (host.command and host.command.fusable) or host.key == self._handover:
            return False
        kernel = cast(KernelCommand, host.command)
        # Fusion has already joined those one-item kernels that are worth a compile.
        is_new = kernel.items > 1 or isinstance(tail.command, LoopTest)
        return is_new and kernel.takes_tails(self._target)

    def _ends_in_one_thread(self, host: int) -> bool:
        return cast(KernelCommand, self._dag[host].command).ends_in_one_thread(self._target)

    def _delays_nothing(self, index: int, host: int) -> bool:
        """Whether the launches that follow a node all follow this host too."""
        later = [k for k, small in enumerate(self._small) if not small and self._precedes(index, k)]
        return all(self._precedes(host, each) for each in later)

    def _may_run_in(self, index: int, host: int) -> bool:
        """Whether all that a node follows is done by the time that the host's next tail runs."""
        for earlier in self._dag[index].after:
            if earlier == host:
                if not self._ends_in_one_thread(host):
                    return False
            elif self._home[earlier] != host and not self._precedes(self._home[earlier], host):
                return False
        return True

    def _has_room(self, group: list[int]) -> bool:
        commands = [cast(RunCommand, self._dag[each].command) for each in group]
        programs = tuple([cast(KernelCommand, each.as_launch()).program for each in commands])
        if len(group) > 1 + _MAX_TAILS or sum(p.layout.total_words for p in programs) >= MAX_WORDS:
            return False
        if len(self._programs) < _MAX_PROGRAMS:
            self._programs.add(programs)
        return programs in self._programs


def _joined(nodes: Dag) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    members = tuple([key for node in nodes for key in node.members or [node.key]])
    return Node(nodes[0].key, WithTails(nodes), (), members)
