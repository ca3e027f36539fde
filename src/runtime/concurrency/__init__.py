"""Threads and event loops: waking a task from any thread, and running calls off the loop.

Nothing here knows about devices, and it imports nothing else of the package.
"""
