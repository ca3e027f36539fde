"""Running a compiled plan.

An `Instance` is one set of the plan's buffers (`memory`), with `ports` that place a run's inputs
and outputs, and an `Executable` that launches the work by `replay` or through `streams`, and keeps
its launches current (`updates`). `admission` lends instances to callers. A `RunState` owns one run,
and `Run` is the handle that `submit` gives for it. `signature` checks inputs, and `state` checks
and places the Arrays that a run updates. `factory` builds executables, and `parts` holds the events
and native graphs of one. A `recording_instance` has an executable for each shape of the work that
its `recorders` capture. `notes` says in an error where it arose.

It may import `planning`, `passes` and `ir`.
"""
