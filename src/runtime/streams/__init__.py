"""Order and completion on one device: what runs after what, and who hears when it has ended.

From the bottom up: `poller` wakes tasks, `engine` holds an open device, `ordered_stream` issues
steps without blocking, `point` is a place in a stream to wait for, and `claims` orders work on
shared arrays. `tracked_stream` (for queues) and `submission` (for a plan's runs) put those
together. `host_step` runs Python in a stream, and `failure` carries an error to its await. `pool`,
`reduce_memory` and `loader` provide memory and kernels.

It may import `model`, `backends` and `concurrency`, and knows nothing of how kernels are made.
"""
