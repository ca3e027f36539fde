"""One caller's inputs as a row of a batch, and the run that serves some rows."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeAlias

import anyio
import numpy as np
from numpy.typing import NDArray

from runtime import Array, Runner
from runtime.lowlevel import Converter, Resources, stack
from scheduler.execution.ports import describe
from scheduler.execution.signature import Signature

Values: TypeAlias = dict[str, Any]
_REMEMBERED_KINDS = 1024
_LARGE = 1 << 16  # bytes
_QUICK_COPY = 1 << 20  # bytes


def _copied_rows(result: NDArray[Any]) -> list[NDArray[Any]]:
    return list(map(np.array, result))


def _converted(converter: Converter, values: NDArray[Any]) -> NDArray[Any]:
    converter.store(values, result := np.empty(values.shape, converter.dtype))
    return result


class Rows:
    """Rows of one `kind` have the same names, shapes and dtypes, and so can share a run."""

    def __init__(
        self,
        resources: Resources,
        signature: Signature,
        call: Callable[..., Awaitable[Values]],
        names: Sequence[str],
        shared: Mapping[str, object],
    ) -> None:
        self._resources, self._signature, self._call = resources, signature, call
        self._runner: Runner = resources.runner
        self._names = names
        for name in shared:
            if name in names:
                raise TypeError(f"input {name!r} has a row for each caller, so cannot be shared")
        if shared.keys() != set(others := [name for name in signature.names if name not in names]):
            raise signature.mismatch(shared, others, "for all rows to share, batched")
        self._shared: Values = {}
        for name, value in shared.items():
            if not isinstance(value := signature.normalised(name, value), Array):
                value = _converted(signature.converters[name], value)  # a copy, which is ours
            self._shared[name] = value
        self._to_upload = [
            name
            for name, value in self._shared.items()
            if not isinstance(value, Array) and value.nbytes > _LARGE
        ]
        self.known: set[Hashable] = set()
        """Kinds of NumPy rows that need neither checks nor conversion."""
        self.runs = 0

    async def admit(self, row: Values) -> Hashable:
        """Give a row's values their inputs' dtypes, and return its kind. It raises if a run of
        that row alone would refuse it."""
        if row.keys() != set(self._names):
            raise self._signature.mismatch(row, self._names, "a row")
        for name in self._names:  # this also puts them in order
            row[name] = await self._conform(name, row.pop(name))
        kind: Hashable = (*row, *map(describe, row.values()))
        if kind not in self.known:
            self._check_sizes(row)
        if Array in map(type, row.values()):
            return kind, "on the device"  # an Array's description does not show that it is usable
        if len(self.known) >= _REMEMBERED_KINDS:
            self.known.clear()
        self.known.add(kind)
        return kind

    async def _conform(self, name: str, given: object) -> NDArray[Any] | Array:
        resources, converter = self._resources, self._signature.converters[name]
        value = self._signature.normalised(name, given, is_row=True)
        if isinstance(value, Array):
            await resources.reserve([value])
            if value.dtype == converter.dtype and value.contiguous:
                return value
            return await self._runner.array(value, converter.dtype)
        if value.dtype == converter.dtype:
            return value
        if value.nbytes > _QUICK_COPY:
            return await resources.engine.offload(partial(_converted, converter, value)).result()
        return _converted(converter, value)

    def _check_sizes(self, row: Values) -> None:
        try:
            self._signature.sizes(self._shared | {name: row[name][None] for name in row})
        except ValueError as error:
            error.add_note("Axes are counted as in the plan's input, where 0 is the batch's.")
            raise

    async def run(self, rows: Sequence[Values]) -> list[Values]:
        """The outputs for each of some admitted rows of one kind."""
        for name in self._to_upload:
            self._shared[name] = await self._runner.array(self._shared[name])
        self._to_upload = []
        inputs = self._shared.copy()
        for name in self._names:
            inputs[name] = await stack(self._resources, list(map(itemgetter(name), rows)))
        self.runs += 1
        if not (outputs := await self._call(**inputs)):
            return [{} for _ in rows]
        by_row = zip(*[await self._split(each) for each in outputs.values()], strict=True)
        return list(map(dict, map(zip, repeat(outputs), by_row)))

    async def _split(self, result: NDArray[Any] | Array) -> Sequence[Any]:
        """NumPy rows are copied, so that none leads to the other callers' or keeps them alive."""
        if isinstance(result, Array) or len(result) == 1:
            return [result[index, ...] for index in range(len(result))]
        if result.nbytes <= _QUICK_COPY:
            return _copied_rows(result)
        # Not one of the runner's jobs, since the results outlive a runner that closes meanwhile.
        return await anyio.to_thread.run_sync(_copied_rows, result, abandon_on_cancel=True)
