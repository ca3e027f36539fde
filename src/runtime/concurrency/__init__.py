"""Threads and event loops: waking a task from any thread, and running calls off the loop.

`wakeups` waits and wakes, `workers` has the threads, `jobs` awaits a call in one of them, and
`caller` calls back to a task's event loop. It imports nothing else of the package.
"""
