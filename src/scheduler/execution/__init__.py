"""Running a compiled plan.

An `Instance` serves one run at a time, with `ports` that place the run's inputs and outputs, and an
`Executable` that launches the work. `factory` builds executables, and a `recording_instance` has
one for each shape of its recorded work. `admission` lends instances to callers. A `RunState` owns
one run, and `Run` is the handle that `submit` gives for it. `signature` checks inputs, and `state`
checks and places the Arrays that a run updates.

It may import `launching`, `planning`, `passes` and `ir`.
"""
