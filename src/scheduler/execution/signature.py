"""Checking a run's inputs, and taking its sizes from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runtime import Array, Buffer, Runner, Size
from runtime.lowlevel import LaunchCommand, Sizes, as_host_array, on_device, resolve, variables
from scheduler.ir.dag import walk
from scheduler.ir.snapshot import Snapshot
from scheduler.planning.layout import Blueprint

Value: TypeAlias = NDArray[Any] | Array


class Signature:
    def __init__(self, snapshot: Snapshot, blueprint: Blueprint) -> None:
        self._inputs = snapshot.inputs
        self._target = blueprint.target
        self._sized = [
            (storage, name, place, dim)
            for name, storage in self._inputs.items()
            for place, dim in enumerate(storage.shape)
            if isinstance(dim, Size)
        ]
        given = {dim for *_, dim in self._sized if dim.variables == {dim}}
        users = [
            (n.key, n.command) for n in walk(snapshot.dag) if n.command and n.command.variables
        ]
        needs = [(f"node {key!r}", command.variables) for key, command in users]
        needs += [(storage.name, variables(storage.shape)) for storage in self._inputs.values()]
        needs += [(f"output {each.name!r}", each.variables) for each in snapshot.outputs]
        for what, needed in needs:
            for size in needed - given:
                raise ValueError(f"{what} depends on {size}, which is not a dimension of any input")
        # A size that these would refuse is refused even though they have been optimised away.
        self._removed = [
            command
            for key, command in users
            if isinstance(command, LaunchCommand) and key not in blueprint.covered
        ]

    def check(self, runner: Runner, inputs: Mapping[str, object]) -> tuple[list[Value], Sizes]:
        """The values in the order of the graph's inputs, and the sizes that they give."""
        if inputs.keys() != self._inputs.keys():
            raise TypeError(self._mismatch(inputs))
        values: list[Value] = []
        for name, storage in self._inputs.items():
            value: Any = inputs[name]
            if type(value) is not np.ndarray or value.dtype != storage.dtype:
                if isinstance(value, Buffer) or on_device(value):
                    value = runner.from_dlpack(value)
                else:
                    value = as_host_array(value, storage.dtype, storage.name)
            if value.shape != storage.shape and not _may_fit(value.shape, storage.shape):
                raise ValueError(
                    f"{storage.name} must have shape {storage.shape}, not {value.shape}"
                )
            values.append(value)
        if not self._sized:
            return values, {}
        return values, self._sizes(dict(zip(self._inputs, values, strict=True)))

    def _sizes(self, values: Mapping[str, Value]) -> Sizes:
        sizes: dict[Size, int] = {}
        sources: dict[Size, str] = {}
        for storage, name, place, dim in self._sized:
            if type(dim) is Size and dim not in sizes:
                sizes[dim], sources[dim] = values[name].shape[place], storage.name
                if sizes[dim] > dim.max:
                    raise ValueError(
                        f"{storage.name} has length {sizes[dim]} along axis {place}, "
                        f"and the maximum of {dim} is {dim.max}"
                    )
        for storage, name, place, dim in self._sized:
            if (length := values[name].shape[place]) != resolve(dim, sizes):
                origin = " and ".join(sorted({sources[each] for each in dim.variables}))
                raise ValueError(
                    f"{storage.name} has length {length} along axis {place}, "
                    f"but {origin} makes {dim} equal {resolve(dim, sizes)}"
                )
        for command in self._removed:
            command.bind(self._target, lambda storage: 0, sizes)
        return sizes

    def _mismatch(self, inputs: Mapping[str, object]) -> str:
        wrong = {
            "missing": [name for name in self._inputs if name not in inputs],
            "unknown": [name for name in inputs if name not in self._inputs],
        }
        faults = [f"{kind} input {name!r}" for kind, names in wrong.items() for name in names]
        return f"{', '.join(faults)}; this plan takes {list(self._inputs)}"


def _may_fit(shape: tuple[int, ...], wanted: tuple[int | Size, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        have == want or isinstance(want, Size) for have, want in zip(shape, wanted, strict=True)
    )
