"""A graph's buffer, on which NumPy's operators and functions add nodes to that graph."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from runtime import Buffer, ShapeLike, Size
from runtime.lowlevel import Storage
from scheduler.ir.builder import Builder, Moment

_Function = TypeVar("_Function", bound=Callable[..., Any])
OPERATIONS: dict[Hashable, Callable[..., Any]] = {}
"""By NumPy's function, or by the name of a ufunc's method."""
OPERANDS = Buffer, Size, int, float, complex, np.generic, np.ndarray, list, tuple
_signature = cache(inspect.signature)


def implements(*keys: Hashable) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(keys, function))
        return function

    return register


def lacking(name: str) -> TypeError:
    return TypeError(
        f"a graph's buffers do not support {name}: write it with other NumPy functions or as a "
        "@kernel, or call it in a host_task"
    )


def _call(key: Hashable, name: str, *arguments: Any, **keywords: Any) -> Any:
    if (function := OPERATIONS.get(key)) is None:
        raise lacking(name)
    try:
        if keywords or not isinstance(key, str):
            _signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise lacking(f"this call of {name} ({error})") from None
    return function(*arguments, **keywords)


def _method(function: Callable[..., Any]) -> Callable[..., GraphBuffer]:
    def call(self: GraphBuffer, *arguments: Any, **keywords: Any) -> GraphBuffer:
        result: GraphBuffer = _call(function, f".{function.__name__}", self, *arguments, **keywords)
        return result

    call.__name__, call.__doc__ = function.__name__, f"As `np.{function.__name__}`."
    return call


def _needs_values(doing: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(self: GraphBuffer, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            f"{doing} needs the values of {self!r}, which has none while its graph is being built: "
            f"{instead}"
        )

    return refuse


_AS_NUMBER = "compute with the buffer itself, use .astype, or return it with g.output"


class GraphBuffer(Buffer, NDArrayOperatorsMixin):
    """What a `Graph` gives. It is an ordinary buffer to kernels and tasks."""

    is_scalar = False
    """Whether NumPy would have a scalar here, which `+=` replaces and does not change."""
    indexed_at: Moment | None = None
    """For an element, or a view of a scalar, when it was taken. Expressions see its value then."""
    earlier_value: GraphBuffer | None = None
    formula: Any = None
    """For a scalar that an element-wise operation gave, how to compute it again."""
    _builder: weakref.ref[Builder]  # weak, so that a graph and its Arrays are freed at once

    __hash__ = Buffer.__hash__

    @classmethod
    def of(cls, builder: Builder, memory: Storage | Buffer) -> Self:
        if isinstance(memory, Buffer):
            buffer = cls(memory.storage, memory.spans, memory.axes, memory.frame)
        else:
            buffer = cls(memory)
        buffer._builder = weakref.ref(builder)
        return buffer

    @property
    def builder(self) -> Builder:
        if (builder := self._builder()) is None:
            raise ValueError(f"the graph of {self!r} no longer exists")
        return builder

    def now(self) -> Moment | None:
        builder = self._builder()
        return builder.now(self) if builder else None

    def _view(self, *parts: Any) -> Self:
        view = super()._view(*parts)
        view._builder = self._builder
        if self.is_scalar or self.indexed_at:  # NumPy would give a copy
            view.is_scalar = self.is_scalar and not view.ndim
            view.indexed_at = self.indexed_at or self.now()
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain buffer, so that a command is pickled without its graph."""
        return Buffer, (self.storage, self.spans, self.axes, self.frame)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any
    ) -> Any:
        if not all(isinstance(each, OPERANDS) for each in inputs) and method != "at":
            return NotImplemented
        if ufunc in OPERATIONS and method == "__call__":
            return _call(ufunc, f"np.{ufunc.__name__}", *inputs, **keywords)
        name = f"np.{ufunc.__name__}.{method}".removesuffix(".__call__")
        return _call(method, name, ufunc, *inputs, **keywords)

    def __array_function__(
        self, function: Any, types: Any, arguments: Any, keywords: dict[str, Any]
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        if function in _CREATORS:  # NumPy leaves out the `like` that it has dispatched on
            keywords = keywords | {"like": self}
        return _call(function, name, *arguments, **keywords)

    def __eq__(self, other: object) -> Any:
        return np.equal(self, other) if isinstance(other, OPERANDS) else NotImplemented  # type: ignore[arg-type]

    def __ne__(self, other: object) -> Any:
        return np.not_equal(self, other) if isinstance(other, OPERANDS) else NotImplemented  # type: ignore[arg-type]

    def __pow__(self, other: Any) -> Any:
        """NumPy squares an array for `** 2`, which gives booleans another dtype than `np.power`."""
        squares = type(other) is int and other == 2 and not self.is_scalar
        return np.square(self) if squares else super().__pow__(other)

    def __imatmul__(self, other: Any) -> Any:
        return np.matmul(self, other, out=self)  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Self:
        result: Self = OPERATIONS[operator.getitem](self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        OPERATIONS[operator.setitem](self, key, value)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> GraphBuffer:
        result: GraphBuffer = OPERATIONS[np.astype](self, dtype, copy=copy)
        return result

    def reshape(self, *shape: ShapeLike) -> Self:
        """A view if NumPy would give one, and otherwise a copy."""
        result: Self = OPERATIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape)
        return result

    def transpose(self, *axes: Any) -> Self:
        one_sequence = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        return super().transpose(*(axes[0] or ()) if one_sequence else axes)

    def copy(self) -> GraphBuffer:
        result = _method(np.copy)(self)
        result.is_scalar = self.is_scalar
        return result

    def flatten(self) -> GraphBuffer:
        return self.copy().reshape(-1)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *arguments: Any, **keywords: Any) -> None:
        self[...] = _call(np.sort, ".sort", self, *arguments, **keywords)

    @property
    def real(self) -> GraphBuffer:
        return _method(np.real)(self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> GraphBuffer:
        return _method(np.imag)(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    @property
    def mT(self) -> GraphBuffer:
        return self.swapaxes(-1, -2)

    def conjugate(self) -> Any:
        return np.conjugate(self)

    conj = conjugate
    all, any = _method(np.all), _method(np.any)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    clip, round = _method(np.clip), _method(np.round)
    cumprod, cumsum = _method(np.cumprod), _method(np.cumsum)
    dot, searchsorted, take = _method(np.dot), _method(np.searchsorted), _method(np.take)
    max, min, prod, sum = _method(np.max), _method(np.min), _method(np.prod), _method(np.sum)
    mean, std, var = _method(np.mean), _method(np.std), _method(np.var)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)

    __bool__ = _needs_values(
        "a truth test",
        "use np.where for values, `with g.when(flag)` for an if, g.iterate for a while, "
        "& and | to join tests, and `is` to compare buffers themselves",
    )
    __float__ = __int__ = __complex__ = item = _needs_values("a Python number", _AS_NUMBER)
    __index__ = _needs_values(
        "a Python index",
        "index one of the graph's buffers with it (g.constant and g.buffer make them), and loop "
        "with g.iterate",
    )
    __array__ = tolist = _needs_values(
        "a NumPy array",
        "use np.stack to join buffers, g.constant for an array that one indexes, .copy() for a "
        "copy, and g.output or a host_task to see values",
    )


def _in_place(name: str) -> Callable[[GraphBuffer, Any], Any]:
    def operate(self: GraphBuffer, other: Any) -> Any:
        method = f"__{name}__" if self.is_scalar else f"__i{name}__"
        return getattr(NDArrayOperatorsMixin, method)(self, other)

    return operate


_CREATORS = np.zeros, np.ones, np.empty, np.full, np.arange
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(GraphBuffer, f"__i{_name}__", _in_place(_name))
for _name in ("lshift", "rshift", "and", "or", "xor"):
    setattr(GraphBuffer, f"__i{_name}__", _in_place(_name))
