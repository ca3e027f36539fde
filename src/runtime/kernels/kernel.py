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
from runtime.kernels.arguments import describe, device_defaults, flatten, is_plain
from runtime.kernels.kernel_command import KernelCommand, WorkGroups
from runtime.kernels.reducers import Reducer
from runtime.kernels.specialisation import Specialisation, program_for
from runtime.language.analysis.linear import Unpredictable
from runtime.language.analysis.summary import Summary
from runtime.language.codegen.program import KernelProgram
from runtime.language.frontend.translate import Translator
from runtime.language.tree import Scalar
from runtime.language.types import (
    INT64,
    UINT64,
    Type,
)
from runtime.limits import MAX_ELEMENTS
from runtime.model.buffer import Buffer
from runtime.model.size import Size, resolve
from runtime.model.storage import Shape, ShapeLike, as_shape

_REMEMBERED = 24  # sets of outside values and short lengths, for each set of argument types
_MOST_KEYS = 1024  # sets of argument types
_MANY_CHANGES = 100
_Outline = tuple[tuple[Hashable, ...], tuple[tuple[str, Hashable], ...]]
"""The outlines of a command's positional arguments, and of its keywords."""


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
        self._device_defaults = device_defaults(function)
        self._specialised: dict[Hashable, list[Specialisation]] = {}
        """By argument types. Several differ in outside values or in short lengths."""
        self._changes = 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__kernel_function__(*arguments, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        """A specialisation refers to this process's globals, so a copy makes its own."""
        return vars(self) | {"_specialised": {}}

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def command(
        self, extent: ShapeLike | WorkGroups, /, *arguments: Any, **keywords: Any
    ) -> KernelCommand:
        """One call of the function for each index in `extent`. Nothing runs yet."""
        group_size = None
        if type(extent) is int and 0 <= extent <= MAX_ELEMENTS:
            shape: Shape = (extent,)
        elif isinstance(extent, WorkGroups):
            shape, group_size = (extent.count,), extent.size
        else:
            shape = self._shape(extent)
        outline = None
        if keywords or self._device_defaults or not all(map(is_plain, arguments)):
            outline, arguments = self._flattened(arguments, keywords)
        signature: list[object] = [len(shape), group_size, outline]
        for each in arguments:
            if isinstance(each, Buffer):
                signature.append((each.dtype, each.ndim, each.unit_stride))
            elif isinstance(each, Reducer):
                signature.append((type(each), each.result.dtype, each.result.ndim))
            else:
                signature.append(type(each))
        key = tuple(signature)
        for found in self._specialised.get(key, ()):
            if found.is_current() and (not found.has_lengths or found.has_lengths(arguments)):
                break
        else:
            found = self._specialise(len(shape), group_size, outline, arguments)
            self._remember(key, found, arguments)
        summary, launched, positions, reducers, rounded = found.for_launch(shape, arguments)

        buffers = [arguments[position] for position in positions]
        results = [arguments[position].result for position in reducers]
        labels = found.labels
        scalars = [self._scalar(e, arguments[e.position], labels) for e in summary.scalars]
        for number, narrow, overflow in rounded:
            value = scalars[number]
            if isinstance(value, bytes):
                value = arguments[summary.scalars[number].position]
            if overflow <= abs(value.max if isinstance(value, Size) else value) < math.inf:
                raise self._too_large(summary.scalars[number], value, narrow, labels)
        if summary.narrowings:
            self._check_ints(summary, scalars)
        for position in reducers:
            arguments[position].check_extent(shape)
        if len({buffer.storage for buffer in buffers + results}) < len(buffers) + len(results):
            launched, buffers = self._merge(summary, shape, buffers, results, labels)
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

    def _too_large(
        self, scalar: Scalar, value: object, type: Type, labels: list[str]
    ) -> ValueError:
        name = "a length of " * (scalar.axis is not None) + repr(labels[scalar.position])
        return ValueError(
            f"kernel {self.name}: {name} is {value}, which would be infinite in {type}: "
            "use a wider dtype, or pass math.inf"
        )

    def _flattened(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[_Outline, tuple[Any, ...]]:
        code = self.__kernel_function__.__code__
        given = code.co_varnames[: min(len(arguments) + 1, code.co_argcount)]
        named = {k: v for k, v in self._device_defaults.items() if k not in given} | keywords
        leaves: list[Any] = []
        positional = tuple([flatten(each, leaves) for each in arguments])
        by_name = tuple([(name, flatten(each, leaves)) for name, each in named.items()])
        return (positional, by_name), tuple(leaves)

    def _specialise(
        self, rank: int, size: int | None, outline: _Outline | None, leaves: Sequence[Any]
    ) -> Specialisation:
        outlines, by_name = outline or ((None,) * len(leaves), ())
        values, named, labels = describe(self.__kernel_function__, outlines, dict(by_name), leaves)
        shapes = [each.shape if isinstance(each, Buffer) else () for each in leaves]
        translation = self._translator.translate(rank, size, values, named, shapes)
        return Specialisation(translation, leaves, labels, self._check_races)

    def _remember(self, key: Hashable, new: Specialisation, arguments: Sequence[Any]) -> None:
        earlier = self._specialised.get(key, [])
        self._specialised[key] = [new, *earlier][:_REMEMBERED]
        for old in list(self._specialised)[:-_MOST_KEYS]:  # each new closure makes another
            self._specialised.pop(old, None)
        if any(not each.has_lengths or each.has_lengths(arguments) for each in earlier):
            self._changes += 1
            if self._changes == _MANY_CHANGES:
                problem = f"kernel {self.name} has been compiled again {_MANY_CHANGES} times"
                fix = "because a value from outside it keeps changing; pass that as an argument"
                warnings.warn(f"{problem}, {fix}", KernelWarning, stacklevel=3)

    def _scalar(self, scalar: Scalar, argument: Any, labels: list[str]) -> Any:
        if scalar.axis is not None:
            return argument.shape[scalar.axis]
        if scalar.type.kind == "c":
            return np.complex128(argument).tobytes()
        if isinstance(argument, np.generic):
            return argument.item()
        if isinstance(argument, int) and not -(1 << 63) <= argument < 1 << 63:
            advice = "; pass a numpy.uint64" * (argument in UINT64.values)
            label = labels[scalar.position]
            raise OverflowError(f"kernel {self.name}: {label!r} does not fit in {INT64}{advice}")
        return argument

    def _merge(
        self,
        summary: Summary,
        shape: Shape,
        buffers: list[Buffer],
        results: list[Buffer],
        names: list[str],
    ) -> tuple[KernelProgram, list[Buffer]]:
        """Refuse arguments that overlap unsafely. A written view given twice becomes one buffer."""
        labels = [names[use.memory.position] for use in summary.uses]
        labels += [names[fold.position] for fold in summary.kernel.reductions]
        alone = shape in ((), (1,)) and not summary.kernel.assumes_apart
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
        if buffer.readonly:
            raise ValueError(
                f"kernel {name} writes to {buffer!r}, but inputs and constants are read-only, "
                "as are broadcast views"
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
