"""The executor that plays a schedule through streams, events and waits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from runtime.lowlevel import Event, LaunchCommand, OrderedStream
from scheduler.ir.dag import Dag, Node
from scheduler.launching.parts import ExecutableParts, Piece
from scheduler.launching.updates import Calls
from scheduler.limits import MAX_STREAMS
from scheduler.planning.schedule import Schedule, Step

_CALLS_PER_PIECE = OrderedStream.MAX_CALLS - MAX_STREAMS - 8  # leaves room to join every stream


def build_pieces(
    dag: Dag, schedule: Schedule, streams: Sequence[OrderedStream], parts: ExecutableParts
) -> list[Piece]:
    """Driver calls with their arguments ready, as pieces for the first stream. It blocks.

    The other streams fork from the first and join it again at the end of each piece, so its
    progress bounds what is waiting on all of them.
    """
    main, natives = streams[0].native, [stream.native for stream in streams]
    records: dict[Hashable, Event] = {}
    fork = parts.event() if len(streams) > 1 else None

    def joins(numbers: Sequence[int]) -> list[Callable[[], None]]:
        pairs = [(natives[number], parts.event()) for number in numbers if number]
        return [call for s, e in pairs for call in (partial(s.record, e), partial(main.wait, e))]

    join_all, started = joins(range(len(streams))), {0}
    pieces: list[Piece] = []
    for steps in _batches(schedule.steps):
        tape: Calls = {}
        if fork and not pieces:
            _append(tape, partial(main.record, fork))
        loose: dict[int, Hashable] = {}  # the streams whose last step nothing waits for
        for step in steps:
            native = natives[step.stream]
            if fork and step.stream not in started and not step.waits:
                _append(tape, partial(native.wait, fork))
            started.add(step.stream)
            _append(tape, *(partial(native.wait, records[key]) for key in step.waits))
            _add_work(tape, dag[step.index], streams[step.stream], parts)
            if step.record:
                records[step.node] = parts.event()
                _append(tape, partial(native.record, records[step.node]))
            loose = {number: key for number, key in loose.items() if key not in step.waits}
            loose[step.stream] = step.node
        _append(tape, *joins(list(loose)))
        calls = sum(_calls(step) for step in steps) + len(streams)
        pieces.append(Piece(partial(_play, tape, join_all), calls))
    return pieces


def _append(tape: Calls, *calls: Callable[[], None]) -> None:
    tape.update(enumerate(calls, len(tape)))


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


def _add_work(tape: Calls, node: Node, stream: OrderedStream, parts: ExecutableParts) -> None:
    key, command, native = node.key, node.command, stream.native
    if command and command.is_output:
        _append(tape, partial(native.record, parts.mark(command.name)))
    elif command and (launch := command.as_launch()):
        if timer := parts.timer(key):
            _append(tape, partial(parts.timed.add, key), partial(native.record, timer.start))
        add_launch(tape, key, launch, stream, parts)
        if timer:
            _append(tape, partial(native.record, timer.end))


def add_launch(
    tape: Calls,
    key: Hashable,
    command: LaunchCommand,
    stream: OrderedStream,
    parts: ExecutableParts,
) -> None:
    """Append a launch, which is kept up to date."""
    parts.launches.track(key, command, tape, len(tape), stream.native.prepare)
    _append(tape, stream.native.prepare(parts.launches.make(key, command)))


def _play(tape: Calls, join_all: Sequence[Callable[[], None]]) -> None:
    try:
        for call in tape.values():
            call()
    except BaseException:
        for call in join_all:  # the waits that would have gathered the other streams are missing
            call()
        raise
