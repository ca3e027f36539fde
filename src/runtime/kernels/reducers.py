"""Reducers: arguments that fold one value from every work item into a buffer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from runtime.language.tree import ARG_RULES
from runtime.language.types import type_of, type_of_number
from runtime.model.buffer import Buffer
from runtime.model.size import elements
from runtime.model.storage import Shape, as_dtype


class Reducer:
    """Wraps the buffer that gets the result. A kernel contributes with `.combine(value)`."""

    rule: ClassVar[str | tuple[FunctionType, object]]

    def __init__(self, result: Buffer) -> None:
        name = type(self).__name__
        if not hasattr(self, "rule"):
            raise TypeError(
                f"{name} has no operator: use Sum, Min, ... or define one with @reducer"
            )
        if not isinstance(result, Buffer):
            raise TypeError(f"{name} takes the buffer for its result, not {type(result).__name__}")
        self.result_dtype(result.dtype)
        if not isinstance(self.rule, str) and type_of(result.dtype).kind in "fc":
            finite_scalar(f"the identity of {name}", self.rule[1], result.dtype)
        elif not isinstance(self.rule, str):
            identity: Any = self.rule[1]
            real = not np.iscomplexobj(identity)
            whole = real and math.isfinite(identity) and identity == int(identity)
            if not whole or int(identity) not in type_of(result.dtype).values:
                raise ValueError(f"{name}: the identity {identity!r} is not a {result.dtype} value")
        self.result = result

    def check_extent(self, shape: Shape) -> None:
        """Raise if the result's dtype is too narrow for a reduction over this many items."""

    @classmethod
    def result_dtype(cls, source: DTypeLike) -> np.dtype[Any]:
        """The dtype that NumPy gives this reduction of a `source`."""
        dtype = as_dtype(source)
        if dtype.kind == "c" and cls.rule in ("Min", "Max", *ARG_RULES):
            raise TypeError(f"{cls.__name__} needs values that have an order, not {dtype}")
        return dtype

    def combine(self, value: SupportsFloat | complex, index: SupportsIndex | None = None) -> None:
        """In a kernel, contribute a value. `ArgMin` and `ArgMax` may be given its index too."""
        raise TypeError(f"{self!r} takes values only in a kernel that is run as a command")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.result!r})"


def finite_scalar(what: str, number: Any, dtype: np.dtype[Any]) -> Any:
    """`number` as a scalar of `dtype`. It is a ValueError if a finite part becomes infinite."""
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        scalar = dtype.type(number if dtype.kind in "biuc" else float(number))
        given, made = complex(number), complex(scalar)
        parts = (given.real, made.real), (given.imag, made.imag)
        if all(math.isfinite(after) or not math.isfinite(before) for before, after in parts):
            return scalar
    raise ValueError(f"{what}: {number!r} is too large for {dtype}: use a wider dtype, or math.inf")


class _Widening(Reducer):
    @classmethod
    def result_dtype(cls, source: DTypeLike) -> np.dtype[Any]:
        dtype = super().result_dtype(source)
        kind = type_of(dtype).kind
        return dtype if kind in "fc" else np.dtype("uint64" if kind == "u" else "int64")


class _ArgReducer(Reducer):
    def __init__(self, result: Buffer) -> None:
        super().__init__(result)
        if result.dtype.kind not in "iu":
            raise TypeError(f"{type(self).__name__} gives an index, which {result!r} cannot hold")

    def check_extent(self, shape: Shape) -> None:
        if (last := elements(shape) - 1) > type_of(self.result.dtype).values[-1]:
            raise OverflowError(
                f"{type(self).__name__} gives an index up to {last:,}, "
                f"which {self.result!r} cannot hold"
            )

    @classmethod
    def result_dtype(cls, source: DTypeLike) -> np.dtype[Any]:
        super().result_dtype(source)
        return np.dtype("int64")


class Sum(_Widening):
    """The sum; 0 if nothing contributes. Floats are added in float64 or better."""

    rule = "Sum"


class Prod(_Widening):
    """The product; 1 if nothing contributes."""

    rule = "Prod"


class Min(Reducer):
    """The least value, or NaN if there is one; the dtype's greatest if nothing contributes."""

    rule = "Min"


class Max(Reducer):
    """The greatest value, or NaN if there is one; the dtype's least if nothing contributes."""

    rule = "Max"


class ArgMin(_ArgReducer):
    """The lowest index of the least value or of a NaN; -1 if nothing contributes.

    `combine(value)` uses the item's flat index, and `combine(value, index)` any other.
    """

    rule = "ArgMin"


class ArgMax(_ArgReducer):
    """As `ArgMin`, for the greatest value."""

    rule = "ArgMax"


def reducer(*, identity: object) -> Callable[[Callable[[Any, Any], Any]], type[Reducer]]:
    """Make a reducer of a function of two values, which must be associative and commutative.

    The function is written in the kernel subset, and reductions in the dtype of the result.
    """
    if type_of_number(identity) is None:
        raise TypeError(f"a reducer's identity is a number, not {identity!r}")

    def define(function: Callable[[Any, Any], Any]) -> type[Reducer]:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a reducer is made of a Python function, not {function!r}")
        members = {name: getattr(function, name) for name in ("__doc__", "__module__")}
        return type(function.__name__, (Reducer,), {**members, "rule": (function, identity)})

    return define
