"""What a plan decides when it compiles. None of it touches a device.

`layout` runs the passes and gives each buffer its place in memory. `partition` cuts the DAG into
`segments` of device work between the steps that need the host, and `lowering` assigns nodes to
streams, which gives a `schedule`. It may import `passes` and `ir`.
"""
