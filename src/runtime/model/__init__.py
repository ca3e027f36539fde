"""Descriptions of work and data. Making one touches no device.

A `buffer` is a view of a `storage`, whose shape may have a `size` that each run gives, or that is
`found` on the device. It is made of `spans`, and reshaped by the rules in `strides`. A `command`
reads and writes buffers, and an `opaque` one runs code that we cannot analyse. `regions` says which
views meet, and `hazards` which accesses must then be ordered. Of the other folders it may import
only `backends`, for its types, besides `errors` and `limits`.
"""
