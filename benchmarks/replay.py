"""A plan's native graph by itself: no checks, no transfers, no results and no event loop."""

from contextlib import closing, contextmanager

from runtime.lowlevel import resources_of

_LOOKS = 100_000  # a few milliseconds' worth


@contextmanager
def bare_replay(plan):
    """A function that repeats the device's share of the plan's latest run, and blocks.

    It is None if a run is more than one native graph. The graph still points at that run's inputs
    and results, so keep those alive, and give the runner no other work meanwhile.
    """
    instance, resources = plan._admission.free[-1], resources_of(plan.runner)
    launch, stream = instance.current.replay, instance.stream
    # A GPU's progress word is the quickest way to see the end. Watching the host's would keep the
    # GIL from the threads that do the work.
    looks = range(_LOOKS if resources.target.driver_streams else 1)

    def replay():
        position = stream.accepted + 1
        launch(position, copies=())
        stream.accepted, progress = position, stream.progress
        for _ in looks:
            if progress[0] >= position:
                return
        stream.native.record(event)
        event.wait()

    with closing(resources.device.event(timer=False)) as event:
        yield replay if launch else None
