"""Threads and event loops: waking a task from any thread, and running calls off the loop.

`wakeups` waits and wakes, `workers` has the threads, `jobs` awaits a call in one of them, and
`caller` calls back to a task's event loop. It imports nothing else of the package.
"""

from runtime.concurrency.caller import Caller, start_detached
from runtime.concurrency.jobs import Activity
from runtime.concurrency.wakeups import Condition, Signal, running_event_loop

__all__ = ["Activity", "Caller", "Condition", "Signal", "running_event_loop", "start_detached"]
