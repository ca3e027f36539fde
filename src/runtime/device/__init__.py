"""What users hold: a runner, its queues and arrays, and the tasks that call their own code.

From the bottom up: `resources` is all that an open runner owns, `queue` submits commands,
`transfer` and `interop` move and share values, and `array`, `tasks` and `runner` are the public
classes over those. It may import every other folder of the runtime.
"""
