"""What tasks and raw kernels refuse, and what they promise, given views and sizes."""

import pytest
from support import ignore

from runtime import host_task, read, stream_task, write
from runtime.model.size import FoundSize
from scheduler import Graph


@pytest.mark.parametrize("task", [host_task, stream_task])
def test_a_length_that_is_found_on_the_device_is_refused(task):
    g = Graph()
    count = FoundSize(8, g.zeros((), "int64"), "count")
    x = g.zeros(count, "float32")
    for argument in (count, count + 1, x, read(x), write(x)):
        with pytest.raises(TypeError, match=r"any task.*cannot take.*found on the device.*kernel"):
            task(ignore, argument)


def test_a_broadcast_view_can_only_be_read():
    repeated = Graph().zeros(3, "float32").broadcast_to((2, 3))
    host_task(ignore, read(repeated))
    with pytest.raises(ValueError, match="read-only"):
        host_task(ignore, repeated)


def test_part_of_a_reshaped_view_does_not_replace_all_that_it_may_overlap():
    g = Graph()
    rows = g.zeros(6, "float32").reshape(2, 3)
    assert host_task(ignore, write(rows)).overwrites == (rows,)
    part = host_task(ignore, write(rows[0]))
    assert part.overwrites == part.replaces == ()
