"""The executor that plays a schedule through streams, events and waits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from runtime import RunQueue
from runtime.lowlevel import MAX_CALLS, Event, Launch, LaunchCommand, Stream
from scheduler.execution.bindings import Bindings, Piece
from scheduler.ir.control import Test
from scheduler.ir.dag import Dag
from scheduler.ir.storage import Ready
from scheduler.limits import MAX_STREAMS
from scheduler.planning.schedule import Schedule, Step

_Tape = list[Callable[[], object]]
_CALLS_PER_PIECE = MAX_CALLS - MAX_STREAMS - 8  # leaves room to join every stream


def build_streams(
    dag: Dag, schedule: Schedule, queues: Sequence[RunQueue], bindings: Bindings
) -> list[Piece]:
    """Driver calls with their arguments ready. The pieces are for the first queue. *Blocks.*

    The other streams fork from it and join it again at the end of each piece, so its progress
    bounds what is waiting on all of them.
    """
    streams = [queue.stream for queue in queues]
    records: dict[Hashable, Event] = {}
    fork = bindings.event() if len(streams) > 1 else None
    spare = {stream: bindings.event() for stream in streams[1:]}
    started = {0}
    pieces: list[Piece] = []
    for steps in _batches(schedule.steps):
        tape: _Tape = [partial(streams[0].record, fork)] if fork and not pieces else []
        loose: dict[int, Hashable] = {}  # the streams whose last step nothing waits for
        for step in steps:
            stream = streams[step.stream]
            if fork and step.stream not in started and not step.waits:
                tape.append(partial(stream.wait, fork))
            started.add(step.stream)
            tape += [partial(stream.wait, records[key]) for key in step.waits]
            _add_work(tape, dag, step, queues[step.stream], bindings)
            if step.record:
                records[step.node] = bindings.event()
                tape.append(partial(stream.record, records[step.node]))
            loose = {number: key for number, key in loose.items() if key not in step.waits}
            loose[step.stream] = step.node
        loose.pop(0, None)
        joins = {streams[number]: bindings.event() for number in loose}
        calls = sum(_calls(step) for step in steps) + len(streams)
        pieces.append(Piece(partial(_play, tape, joins, spare), calls))
    return pieces


def _calls(step: Step) -> int:
    return len(step.waits) + 2


def _batches(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    start = calls = 0
    for place, step in enumerate(steps):
        if calls + _calls(step) > _CALLS_PER_PIECE:
            yield steps[start:place]
            start, calls = place, 0
        calls += _calls(step)
    if steps:
        yield steps[start:]


def _add_work(tape: _Tape, dag: Dag, step: Step, queue: RunQueue, bindings: Bindings) -> None:
    key, command, stream = step.node, dag[step.index].command, queue.stream
    if isinstance(command, Ready):
        bindings.marks[command.name] = bindings.event()
        tape.append(partial(stream.record, bindings.marks[command.name]))
    if isinstance(command, Test):
        command = command.as_launch(None)
    if not isinstance(command, LaunchCommand):
        return
    if timer := bindings.timer(key, queue):
        tape += [partial(bindings.timed.add, key), partial(stream.record, timer.start)]
    place = len(tape)

    def replace(launch: Launch) -> None:
        tape[place] = partial(stream.launch, launch)

    tape.append(partial(stream.launch, bindings.launch(key, command)))
    bindings.watch(key, command, replace)
    if timer:
        tape.append(partial(stream.record, timer.end))


def _play(
    tape: _Tape, joins: dict[Stream, Event], spare: dict[Stream, Event], main: Stream
) -> None:
    try:
        for call in tape:
            call()
    except BaseException:
        joins = spare  # the waits that would have gathered the other streams may not be there
        raise
    finally:
        for stream, event in joins.items():
            stream.record(event)
            main.wait(event)
