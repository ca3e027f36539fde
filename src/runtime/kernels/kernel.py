"""`@kernel`: a Python function of one work item, from which commands are made."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, overload

import numpy as np

from runtime.errors import KernelWarning
from runtime.kernels.kernel_command import KernelCommand, WorkGroups
from runtime.kernels.reducers import Reducer
from runtime.kernels.specialisation import Specialisation, program_for
from runtime.language.analysis.linear import Unpredictable
from runtime.language.analysis.summary import Summary
from runtime.language.codegen.program import KernelProgram
from runtime.language.frontend.translate import Translator
from runtime.language.frontend.tree_builder import ReducerArgument, Value
from runtime.language.tree import Memory, Scalar
from runtime.language.types import (
    INT,
    INT64,
    UINT64,
    Type,
    type_of,
    type_of_number,
)
from runtime.limits import MAX_ELEMENTS
from runtime.model.buffer import Buffer, Shape, ShapeLike, as_shape
from runtime.model.size import Size, resolve

_REMEMBERED = 8  # sets of outside values, for each set of argument types
_MANY_CHANGES = 100


class Kernel:
    """Calling it runs the Python function; `command` describes a launch."""

    def __init__(
        self, function: Callable[..., Any], *, fastmath: bool = False, check_races: bool = True
    ) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a kernel is made of a Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self.name = function.__name__
        self.__kernel_function__ = function
        self._translator = Translator(function, fastmath)
        self._check_races = check_races
        code = function.__code__
        self._parameters = code.co_varnames[1 : code.co_argcount]
        self._specialised: dict[Hashable, list[Specialisation]] = {}
        """By argument types. There are several if a value from outside has changed."""
        self._changes = 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__kernel_function__(*arguments, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        """A specialisation refers to this process's globals, so a copy makes its own."""
        return vars(self) | {"_specialised": {}}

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
            if found.is_current():
                break
        else:
            found = self._specialise(len(shape), group_size, arguments)
            self._specialised[key] = [found, *earlier][:_REMEMBERED]
            self._changes += bool(earlier)
            if earlier and self._changes == _MANY_CHANGES:
                problem = f"kernel {self.name} has been compiled again {_MANY_CHANGES} times"
                fix = "because a value from outside it keeps changing; pass that as an argument"
                warnings.warn(f"{problem}, {fix}", KernelWarning, stacklevel=2)
        summary, launched, positions, reducers, rounded = found.for_launch(shape, arguments)

        buffers = [arguments[position] for position in positions]
        results = [arguments[position].result for position in reducers]
        scalars = [self._scalar(each, arguments[each.position]) for each in summary.scalars]
        for number, narrow, overflow in rounded:
            value = scalars[number]
            if overflow <= abs(value.max if isinstance(value, Size) else value) < math.inf:
                raise self._too_large(summary.scalars[number], value, narrow)
        if summary.narrowings:
            self._check_ints(summary, scalars)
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

    def _check_ints(self, summary: Summary, scalars: list[Any]) -> None:
        """Refuse a Python int that does not fit the dtype it meets. Sizes count as their maxima."""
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

    def _too_large(self, scalar: Scalar, value: object, type: Type) -> ValueError:
        name = "a length of " * (scalar.axis is not None) + repr(self._label(scalar.position))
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

    def _specialise(self, rank: int, size: int | None, arguments: Sequence[Any]) -> Specialisation:
        values = list(itertools.starmap(self._describe, enumerate(arguments)))
        self._translator.check_arity(len(values))
        translation = self._translator.translate(rank, size, values)
        return Specialisation(translation, arguments, self._check_races)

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
            only_read = len(uses) == 2 and not any(use.writes for use in uses)
            if only_read or not first.overlaps(second):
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
        return program_for(summary, map(kept.index, numbers), buffers), buffers


def check_writable(name: str, buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        if buffer.storage.readonly:
            raise ValueError(
                f"kernel {name} writes to {buffer!r}, but inputs and constants are read-only"
            )


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *, fastmath: bool = False, check_races: bool = True
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    fastmath: bool = False,
    check_races: bool = True,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Make a kernel of a function whose first parameter is the index.

    With `fastmath`, a product and a sum in one expression may round once between them.
    Without `check_races`, no update is made atomic and no race is refused.
    """
    make = functools.partial(Kernel, fastmath=fastmath, check_races=check_races)
    return make if function is None else make(function)
