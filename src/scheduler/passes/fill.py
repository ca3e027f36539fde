"""Zero each temporary that could be read before it is written."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from runtime import Buffer, fill
from runtime.lowlevel import Regions, Storage
from scheduler.ir.dag import Added, Dag, Node, contract, simplify, successors
from scheduler.ir.storage import Temporary, made_in


class _Written:
    """The part of one storage that has surely been overwritten."""

    def __init__(self) -> None:
        self._regions: Regions[Buffer] = Regions()
        self._elements = 0  # of the regions that overlap no earlier one

    def add(self, buffer: Buffer) -> None:
        box = buffer.bounds
        if all(box):
            if _grows_with_storage(buffer) and not self._regions.meeting(box):
                self._elements += math.prod(map(len, box))
            self._regions.add(box, buffer)

    def holds(self, buffer: Buffer) -> bool:
        if self._elements * buffer.storage.dtype.itemsize == buffer.storage.nbytes():
            return True
        near = self._regions.meeting(buffer.bounds) if all(buffer.bounds) else []
        return any(self._regions.values[box].covers(buffer) for box in near)


def _grows_with_storage(buffer: Buffer) -> bool:
    """Whether it has all of each axis that varies, and the same part of the others at any size."""
    if buffer.fixed or buffer.frame:
        return buffer.fixed
    pairs = zip(buffer.spans, Buffer(buffer.storage).spans, strict=True)
    return all(
        own == full or (isinstance(own, range) and isinstance(full, range)) for own, full in pairs
    )


def _read_before_written(
    dag: Dag, outer: list[dict[Storage, _Written | None]], afterwards: Iterable[Buffer] = ()
) -> Iterator[Storage]:
    """`outer` has a table for each enclosing body, in which None stands for "overwritten whole"."""
    tables = [{}, *outer]

    def unwritten(reads: Iterable[Buffer]) -> Iterator[Storage]:
        for buffer in reads:
            if isinstance(storage := buffer.storage, Temporary):
                known = [table[storage] for table in tables if storage in table]
                if not any(each is None or each.holds(buffer) for each in known):
                    yield storage

    for node in dag:
        if command := node.nested.entry if node.nested else node.command:
            yield from unwritten(command.reads)
            for buffer in [each for each in command.overwrites if each.exact]:
                if buffer.whole:
                    tables[0][buffer.storage] = None
                elif written := tables[0].setdefault(buffer.storage, _Written()):
                    written.add(buffer)
        if node.nested:  # the body may be skipped, so its writes count only inside it
            yield from _read_before_written(node.nested.body, tables)
    yield from unwritten(afterwards)


def fill_zeros(dag: Dag) -> Dag:
    """Add a fill for each temporary, unless unconditional writes cover all that is read of it.

    One that was made in a loop is filled, on the same terms, in each pass too.
    """
    dag = _fill_bodies(dag, [])
    return _insert_fills(dag, set(_read_before_written(dag, [])))


def _fill_bodies(dag: Dag, read_outside: list[Buffer]) -> Dag:
    """`read_outside` is what nodes outside `dag` read of the temporaries that its loops make."""
    if not any(node.nested for node in dag):
        return dag
    readers: dict[Storage, list[tuple[Node | None, Buffer]]] = {}
    for reader, reads in [(None, read_outside), *((n, n.command.reads) for n in dag if n.command)]:
        for buffer in reads:
            readers.setdefault(buffer.storage, []).append((reader, buffer))
    result = list(dag)
    for index, node in enumerate(dag):
        if nested := node.nested:
            written = {
                b.storage
                for b in nested.writes
                if isinstance(b.storage, Temporary) and b.storage.loops
            }
            outside = [b for each in written for n, b in readers.get(each, ()) if n is not node]
            body = _fill_bodies(nested.body, outside)
            stale = {s for s in _read_before_written(body, [], outside) if made_in(s, node.key)}
            result[index] = node._replace(command=nested.with_body(_insert_fills(body, stale)))
    return result


def _insert_fills(dag: Dag, found: set[Storage]) -> Dag:
    """Put a fill of each of these storages before all of its users."""
    if not found:
        return dag
    result: list[Node] = []
    moved: list[int] = []
    fills: dict[Storage, int] = {}
    for node in dag:
        after = [moved[each] for each in node.after]
        buffers = node.command.reads + node.command.writes if node.command else ()
        for storage in {each.storage: None for each in buffers if each.storage in found}:
            if storage not in fills:
                fills[storage] = len(result)
                zero = fill(Buffer(storage), storage.dtype.type(0))
                result.append(Node(Added(f"zero {storage.name}"), zero, ()))
            after.append(fills[storage])
        moved.append(len(result))
        result.append(node._replace(after=tuple(after)))
    return simplify(result)


def _is_initial_fill(node: Node) -> bool:
    _, command, after, members = node
    if command is None or command.name != "fill" or command.reads or after or members:
        return False
    return all(isinstance(buffer.storage, Temporary) for buffer in command.writes)


def postpone_fills(dag: Dag) -> Dag:
    """Delay a fill that has one user, so that it runs in parallel with that user's predecessor.

    It stays off the critical path, and its storage can reuse memory that earlier nodes freed.
    """
    following, nodes = successors(dag), list(dag)
    late = {i for i, node in enumerate(dag) if len(following[i]) == 1 and _is_initial_fill(node)}
    order = []
    for index, node in enumerate(dag):
        others = [each for each in node.after if each not in late]
        for zeroing in late.intersection(node.after):
            if len(others) == 1:
                earlier = tuple(each for each in dag[others[0]].after if each not in late)
                nodes[zeroing] = dag[zeroing]._replace(after=earlier)
            order.append([zeroing])
        if index not in late:
            order.append([index])
    return contract(nodes, order, lambda members: members[0]) if late else dag
