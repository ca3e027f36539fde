"""Zero the temporaries in which a run could otherwise see what an earlier run left."""

from __future__ import annotations

import math

from runtime import Buffer, Regions, RunCommand, Storage, covers, fill
from scheduler.control import Block
from scheduler.dag import Added, Dag, Node
from scheduler.storage import Temporary


class _Written:
    """The part of one storage that has surely been overwritten."""

    def __init__(self) -> None:
        self._regions: Regions[Buffer] = Regions()
        self._elements = 0  # of the regions that overlap no earlier one

    def add(self, buffer: Buffer) -> None:
        box = buffer.bounds
        if all(box):
            if buffer.fixed and not self._regions.meeting(box):
                self._elements += math.prod(map(len, box))
            self._regions.add(box, buffer)

    def holds(self, buffer: Buffer) -> bool:
        if self._elements * buffer.dtype.itemsize == buffer.storage.nbytes():
            return True
        near = self._regions.meeting(buffer.bounds) if all(buffer.bounds) else []
        return any(covers(self._regions.values[box], buffer) for box in near)


def _read_before_written(
    dag: Dag, outer: list[dict[Storage, _Written | None]], found: dict[Storage, None]
) -> None:
    """In each scope's table, None stands for a storage that is overwritten whole."""
    scopes = [{}, *outer]

    def visit(command: RunCommand) -> None:
        for buffer in command.reads:
            storage = buffer.storage
            if isinstance(storage, Temporary) and storage not in found:
                known = [scope[storage] for scope in scopes if storage in scope]
                if not any(each is None or each.holds(buffer) for each in known):
                    found[storage] = None
        for buffer in command.overwrites:
            if buffer.whole:
                scopes[0][buffer.storage] = None
            elif written := scopes[0].setdefault(buffer.storage, _Written()):
                written.add(buffer)

    for _, command, _, _ in dag:
        if isinstance(command, Block):
            visit(command.test)
            _read_before_written(command.body, scopes, found)  # what it writes, it may not
        elif command is not None:
            visit(command)


def fill_zeros(dag: Dag) -> Dag:
    """Add a fill for each temporary, unless unconditional writes cover all that is read of it."""
    found: dict[Storage, None] = {}
    _read_before_written(dag, [], found)
    users: dict[Storage, set[int]] = {storage: set() for storage in found}
    firsts: dict[Storage, list[int]] = {storage: [] for storage in found}
    needs: dict[int, list[Storage]] = {}
    for index, (_, command, after, _) in enumerate(dag if found else ()):
        for buffer in command.reads + command.writes if command else ():
            if (seen := users.get(buffer.storage)) is not None and index not in seen:
                if seen.isdisjoint(after):
                    firsts[buffer.storage].append(index)
                    needs.setdefault(index, []).append(buffer.storage)
                seen.add(index)
    if not needs:
        return dag

    result: list[Node] = []
    moved: list[int] = []
    fills: dict[Storage, int] = {}
    for index, node in enumerate(dag):
        for storage in needs.get(index, ()):
            if storage not in fills:
                # Beside the step before its one user: off the critical path, yet late enough for
                # the storage to take over memory that an earlier step has finished with.
                sole = len(firsts[storage]) == 1 and len(node.after) == 1
                after = tuple(moved[each] for each in dag[node.after[0]].after) if sole else ()
                fills[storage] = len(result)
                key = Added(f"zero {storage.name}")
                result.append(Node(key, fill(Buffer(storage), storage.dtype.type(0)), after))
        after = (*(moved[each] for each in node.after), *(fills[s] for s in needs.get(index, ())))
        moved.append(len(result))
        result.append(node._replace(after=after))
    return result
