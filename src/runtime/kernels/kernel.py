"""`@kernel`: a Python function of one work item, from which commands are made."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, overload

import numpy as np

from runtime.errors import KernelError
from runtime.kernels.kernel_command import KernelCommand, WorkGroups
from runtime.kernels.reducers import Reducer
from runtime.language.analysis.linear import Unpredictable
from runtime.language.analysis.summary import Summary, analyse
from runtime.language.codegen.arguments import BufferParameter
from runtime.language.codegen.program import KernelProgram, Part, program
from runtime.language.frontend.outside import OutsideValues
from runtime.language.frontend.translate import Translator
from runtime.language.frontend.tree_builder import ReducerArgument, Value
from runtime.language.tree import Memory, Scalar
from runtime.language.types import FLOAT16, FLOAT32, INT, INT64, UINT64, type_of, type_of_number
from runtime.limits import MAX_ELEMENTS
from runtime.model.buffer import Buffer, Shape, ShapeLike, as_shape
from runtime.model.hazards import overlap
from runtime.model.size import Size, resolve

_MOST_VERSIONS = 8


class _Specialisation(NamedTuple):
    """A kernel for one set of argument types, with the positions of its buffers and reducers."""

    summary: Summary
    program: KernelProgram
    buffers: list[int]
    results: list[int]
    outside: OutsideValues
    rounded: list[tuple[int, float]]
    """The scalars that become narrower floats, by number, with the least size that overflows."""


class Kernel:
    """Calling it runs the Python function; `command` describes a launch."""

    def __init__(self, function: Callable[..., Any], *, fastmath: bool = False) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a kernel is made of a Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self.name = function.__name__
        self.__kernel_function__ = function
        self._translator = Translator(function, fastmath)
        code = function.__code__
        self._parameters = code.co_varnames[1 : code.co_argcount]
        self._specialised: dict[Hashable, list[_Specialisation]] = {}
        """By argument types. There are several if a value from outside has changed."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__kernel_function__(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def command(self, extent: ShapeLike | WorkGroups, *arguments: Any) -> KernelCommand:
        """One call of the function for each index in `extent`. Nothing runs yet."""
        group_size = None
        if type(extent) is int and 0 <= extent <= MAX_ELEMENTS:
            shape: Shape = (extent,)
        elif isinstance(extent, WorkGroups):
            shape, group_size = (extent.count,), extent.size
        else:
            shape = self._shape(extent)
        signature: list[object] = [len(shape), group_size]
        for each in arguments:
            if isinstance(each, Buffer):
                signature.append((each.dtype, each.ndim, each.unit_stride))
            elif isinstance(each, Reducer):
                signature.append((type(each), each.result.dtype, each.result.ndim))
            else:
                signature.append(type(each))
        key = tuple(signature)
        for found in (earlier := self._specialised.get(key, [])):
            if found.outside.unchanged():
                break
        else:
            found = self._specialise(len(shape), group_size, arguments)
            self._specialised[key] = [found, *earlier][:_MOST_VERSIONS]
        summary, launched, positions, reducers, _, rounded = found

        buffers = [arguments[position] for position in positions]
        results = [arguments[position].result for position in reducers]
        scalars = [self._scalar(each, arguments[each.position]) for each in summary.scalars]
        for number, overflow in rounded:
            value = scalars[number]
            if overflow <= abs(value.max if isinstance(value, Size) else value) < math.inf:
                raise self._too_large(summary.scalars[number], value, overflow)
        if summary.races or summary.narrowings:
            self._check(summary, shape, scalars)
        for position in reducers:
            arguments[position].check_extent(shape)
        if len({buffer.storage for buffer in buffers + results}) < len(buffers) + len(results):
            launched, buffers = self._merge(summary, shape, buffers, results)
        command = KernelCommand(launched, shape, buffers, scalars, results)
        check_writable(self.name, command.writes)
        return command

    def _shape(self, extent: ShapeLike) -> Shape:
        problem = f"kernel {self.name}: the first argument of command is the extent"
        if isinstance(extent, Buffer | Reducer):
            raise TypeError(f"{problem}, such as x.shape, not {extent!r}")
        try:
            return as_shape(extent)
        except TypeError as error:
            raise TypeError(f"{problem}: {error}") from None

    def _check(self, summary: Summary, shape: Shape, scalars: list[Any]) -> None:
        """Refuse a race at this extent, or a scalar that overflows. Sizes count as their maxima."""
        for name, axes in summary.races:
            if math.prod(resolve(shape[axis]) for axis in axes) > 1:
                raise KernelError(
                    f"kernel {self.name}: several items load and store one element of {name!r}, "
                    "which is a race: use a reducer such as Sum, or atomic_add"
                )
        values = [resolve(each) if isinstance(each, Size) else each for each in scalars]
        for form, type, guards in summary.narrowings:
            try:
                value, reached = form.at(values), all(each.at(values) >= 0 for each in guards)
            except Unpredictable:
                continue
            if reached and value not in type.values:
                raise OverflowError(
                    f"kernel {self.name}: the Python int {value}, from its arguments, meets {type} "
                    "values and does not fit: widen those with int()"
                )

    def _too_large(self, scalar: Scalar, value: object, overflow: float) -> ValueError:
        name = "a length of " * (scalar.axis is not None) + repr(self._label(scalar.position))
        type = FLOAT16 if overflow == FLOAT16.overflow else FLOAT32
        return ValueError(
            f"kernel {self.name}: {name} is {value}, which would be infinite in {type}: "
            "use a wider dtype, or pass math.inf"
        )

    def _label(self, position: int) -> str:
        names = self._parameters
        return names[position] if position < len(names) else f"argument {position + 1}"

    def _describe(self, position: int, argument: object) -> Value:
        name = self._label(position)
        if isinstance(argument, Buffer):
            return Memory(name, position, type_of(argument.dtype), argument.ndim)
        if isinstance(argument, Reducer):
            if argument.result.ndim:
                raise ValueError(
                    f"kernel {self.name}: the result of {name!r} needs a 0-d buffer or view, "
                    f"such as x[0], not {argument.result!r}"
                )
            return ReducerArgument(position, argument.rule, type_of(argument.result.dtype))
        if scalar := INT if isinstance(argument, Size) else type_of_number(argument):
            return Scalar(position, None, scalar)
        if isinstance(argument, np.ndarray):
            raise TypeError(
                f"kernel {self.name}: {name!r} is a NumPy array, which a kernel cannot reach; "
                "pass the result of runner.array, g.input or g.constant"
            )
        raise TypeError(
            f"kernel {self.name}: {name!r} must be a buffer, a number, a size or a reducer, "
            f"not {type(argument).__name__}"
        )

    def _specialise(self, rank: int, size: int | None, arguments: Sequence[Any]) -> _Specialisation:
        values = list(itertools.starmap(self._describe, enumerate(arguments)))
        self._translator.check_arity(len(values))
        translated, outside, floats = self._translator.translate(rank, size, values)
        summary = analyse(translated)
        positions = [use.memory.position for use in summary.uses]
        launched = _program(summary, range(len(positions)), [arguments[k] for k in positions])
        results = [fold.position for fold in translated.reductions]
        numbers = {scalar: number for number, scalar in enumerate(summary.scalars)}
        rounded = [(numbers[each], type.overflow) for each, type in floats if each in numbers]
        return _Specialisation(summary, launched, positions, results, outside, rounded)

    def _scalar(self, scalar: Scalar, argument: Any) -> Any:
        if scalar.axis is not None:
            return argument.shape[scalar.axis]
        if isinstance(argument, np.generic):
            return argument.tobytes() if scalar.type.copy_only else argument.item()
        if isinstance(argument, int) and not -(1 << 63) <= argument < 1 << 63:
            advice = "; pass a numpy.uint64" * (argument in UINT64.values)
            label = self._label(scalar.position)
            raise OverflowError(f"kernel {self.name}: {label!r} does not fit in {INT64}{advice}")
        return argument

    def _merge(
        self, summary: Summary, shape: Shape, buffers: list[Buffer], results: list[Buffer]
    ) -> tuple[KernelProgram, list[Buffer]]:
        """Refuse arguments that overlap unsafely. A written view given twice becomes one buffer."""
        labels = [self._label(use.memory.position) for use in summary.uses]
        labels += [self._label(fold.position) for fold in summary.kernel.reductions]
        alone = shape in ((), (1,))
        numbers = list(range(len(buffers)))
        for (one, first), (two, second) in itertools.combinations(enumerate(buffers + results), 2):
            uses = [summary.uses[number] for number in (one, two) if number < len(buffers)]
            if (len(uses) == 2 and not any(use.writes for use in uses)) or not overlap(
                first, second
            ):
                continue
            private = len(uses) == 2 and (alone or all(use.pointwise for use in uses))
            if not (private and first.same_view(second)):
                raise ValueError(
                    f"kernel {self.name}: {labels[one]!r} and {labels[two]!r} overlap in "
                    f"{first.storage.name} while one is written; they may only be the same view, "
                    "used at the index"
                )
            numbers = [numbers[one] if number == numbers[two] else number for number in numbers]
        kept = sorted(set(numbers))
        buffers = [buffers[number] for number in kept]
        return _program(summary, map(kept.index, numbers), buffers), buffers


def _program(summary: Summary, numbers: Iterable[int], buffers: list[Buffer]) -> KernelProgram:
    return program((Part(summary, tuple(numbers)),), tuple(map(parameter_for, buffers)))


def parameter_for(buffer: Buffer, private: bool = False) -> BufferParameter:
    return BufferParameter(
        type_of(buffer.dtype), buffer.ndim, private or buffer.unit_stride, private
    )


def check_writable(name: str, buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        if buffer.storage.readonly:
            raise ValueError(
                f"kernel {name} writes to {buffer!r}, but inputs and constants are read-only"
            )


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, fastmath: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, fastmath: bool = False
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Make a kernel of a function whose first parameter is the index.

    With `fastmath`, a product and a sum in one expression may round once between them.
    """
    if function is None:
        return functools.partial(Kernel, fastmath=fastmath)
    return Kernel(function, fastmath=fastmath)
