"""Subscripts and assignments: slices, elements, integer buffers and masks.

`subscripts` is the way in. It takes `keys` apart, and gives a view, or leaves the work to `masks`
or `selections`.
"""

from scheduler.arrays.indexing import subscripts

__all__ = ["subscripts"]
