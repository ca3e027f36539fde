"""Works out facts about a typed tree, and faster forms of it. `summary` gathers them.

`bounds` proves indices in range, `interior` removes edge handling and `lockstep` plans the host's
vector loops; they build on `integer_flow` and `linear`. `precision` moves `math` into float32, and
`tallies` finds the buffers that are only added to.
`races/`, `divergence` and `termination` find code that would give a wrong answer, and `rows` code
that would if callers shared a launch.
This folder may import `tree`, `types` and `operations`, but not `frontend` or `codegen`.
"""
