"""`g.iterate`: a device loop that carries values from one pass to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from runtime import Buffer
from scheduler.arrays.buffer import GraphBuffer
from scheduler.arrays.elementwise import common_dtype, converted
from scheduler.arrays.operands import Operation


def iterate(
    call: Operation,
    step: Callable[..., Any],
    values: Any,
    while_: Callable[..., Buffer] | None,
    loop: Callable[[Buffer | bool], AbstractContextManager[object]],
) -> Any:
    several = isinstance(values, tuple | list)
    first = [call.operand(each) for each in (values if several else [values])]
    carried = [converted(call, each, common_dtype(each)) for each in first]
    flag = None if while_ is None else call.result((), bool)

    def test() -> None:
        if while_ and flag is not None:
            wanted = call.array(while_(*carried))
            if wanted.ndim:
                raise ValueError(
                    f"{call.label}: while_ gave {wanted!r}; end it with .any() or .all()"
                )
            converted(call, wanted, np.dtype(bool), flag)

    test()
    with loop(True if flag is None else flag):
        new = step(*carried)
        if several and not (isinstance(new, tuple | list) and len(new) == len(carried)):
            raise TypeError(
                f"{call.label}: the step must return {len(carried)} values, not {new!r}"
            )
        _carry(call, new if several else [new], carried)
        test()
    if hasattr(values, "_make"):
        return values._make(carried)
    return tuple(carried) if several else carried[0]


def _carry(call: Operation, new: Sequence[Any], carried: list[GraphBuffer]) -> None:
    """Assign them all at once, as in `a, b = b, a`."""
    moves = []
    for place, (value, old) in enumerate(zip(map(call.operand, new), carried, strict=True)):
        is_python = type(value) in (bool, int, float, complex)
        dtype = common_dtype(value, old) if is_python else common_dtype(value)
        if (dtype, getattr(value, "shape", ())) != (old.dtype, old.shape):
            raise TypeError(
                f"{call.label}: value {place} starts as {old.dtype}{list(old.shape)}, and the step "
                f"gives {value!r}. It must keep its shape and dtype: use .astype"
            )
        if isinstance(value, GraphBuffer):
            if value.same_view(old):
                continue
            if value.storage in call.builder.mirrors or any(map(value.overlaps, carried)):
                value = converted(call, value, dtype)
        moves.append((value, old))
    for value, old in moves:
        converted(call, value, old.dtype, old)
