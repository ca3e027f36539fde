"""Remove work that no output, Array or opaque command needs."""

from __future__ import annotations

from runtime.lowlevel import Storage
from scheduler.ir.dag import Dag, Node, simplify
from scheduler.ir.storage import Temporary


def prune(dag: Dag, live: frozenset[Storage] | None = None) -> Dag:
    """Work that could fail stays. For a loop's body, `live` is what may be read after a pass."""
    needed = set(live or ())
    result: list[Node] = []
    for node in reversed(dag):
        command = node.command
        if command is None or not (
            command.essential
            or (live is not None and command.variables)
            or any(
                b.storage in needed or not isinstance(b.storage, Temporary) for b in command.writes
            )
        ):
            result.append(node._replace(command=None))
            continue
        if node.nested:
            # The next pass may read anything that the body reads.
            later = {b.storage for b in command.writes} & needed | {
                b.storage for b in command.reads
            }
            command = node.nested.with_body(prune(node.nested.body, frozenset(later)))
            node = node._replace(command=command)
        needed.difference_update([b.storage for b in command.overwrites if b.whole])
        needed.update([buffer.storage for buffer in command.reads])
        result.append(node)
    return simplify(result[::-1])
