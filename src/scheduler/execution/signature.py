"""Checking a run's inputs, and taking its sizes from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from runtime import Array, Buffer, Size
from runtime.lowlevel import Converter, Resources, Sizes
from scheduler.ir.dag import walk
from scheduler.ir.snapshot import Snapshot
from scheduler.ir.storage import State
from scheduler.planning.layout import PlanLayout


class Signature:
    def __init__(self, resources: Resources, snapshot: Snapshot, layout: PlanLayout) -> None:
        self._resources, self._inputs = resources, snapshot.inputs
        self.snapshot, self.names = snapshot, self._inputs.keys()
        self.converters = {name: Converter(s.dtype, s.name) for name, s in self._inputs.items()}
        self.sized_inputs = [name for name, storage in self._inputs.items() if not storage.fixed]
        self._sized_axes = [
            (storage, name, axis, dim)
            for name, storage in self._inputs.items()
            for axis, dim in enumerate(storage.shape)
            if isinstance(dim, Size)
        ]
        given = {dim for *_, dim in self._sized_axes if dim.variables == {dim}}
        users = [node for node in walk(snapshot.dag) if node.command and node.command.variables]
        needs = [(f"node {node.key!r}", node.command.variables) for node in users if node.command]
        needs += [(storage.name, Buffer(storage).variables) for storage in self._inputs.values()]
        needs += [(f"output {each.name!r}", each.variables) for each in snapshot.outputs]
        for what, needed in needs:
            for size in needed - given:
                raise ValueError(f"{what} depends on {size}, which is not a dimension of any input")
        # Optimising must not change which sizes are refused, so pruned launches are still asked.
        pruned = [node.command for node in users if node.key not in layout.covered]
        self._pruned = [launch for each in pruned if each and (launch := each.as_launch())]

    def mismatch(
        self, given: Collection[str], wanted: Sequence[str] | None = None, taker: str = "this plan"
    ) -> TypeError:
        wanted = list(self._inputs) if wanted is None else wanted
        wrong = {
            "missing": [name for name in wanted if name not in given],
            "unknown": [name for name in given if name not in wanted],
        }
        faults = [f"{kind} input {name!r}" for kind, names in wrong.items() for name in names]
        return TypeError(f"{', '.join(faults)}; {taker} takes {wanted}")

    def normalised(self, name: str, value: Any, is_row: bool = False) -> NDArray[Any] | Array:
        """An input as NumPy or an Array, if it has the right kind and its shape can be right."""
        storage = self._inputs[name]
        if type(value) is not np.ndarray or value.dtype != storage.dtype:
            if isinstance(value, Buffer) or Converter.on_device(value):
                value = self._resources.runner.from_dlpack(value)
            else:
                value = self.converters[name].as_numpy(value)
        shape = storage.shape[is_row:]
        if value.shape != shape and not _may_fit(value.shape, shape):
            what = "a row of " * is_row + storage.name
            raise ValueError(f"{what} must have shape {shape}, not {value.shape}")
        return cast("NDArray[Any] | Array", value)

    def normalise(self, inputs: dict[str, Any]) -> None:
        """Replace each input by its `normalised` form."""
        if inputs.keys() != self.names:
            raise self.mismatch(inputs)
        for name, value in inputs.items():
            inputs[name] = self.normalised(name, value)

    def is_read_in_place(self, name: str, value: object) -> bool:
        """Whether a run reads this input from memory that its owner can change at any moment."""
        if isinstance(self._inputs.get(name), State):
            return False
        if isinstance(value, Array):
            return value.memory != "device" or value.storage in self._resources.shared
        return Converter.on_device(value)

    def sizes(self, inputs: Mapping[str, Any]) -> Sizes:
        """The sizes that normalised inputs give, if they agree."""
        sizes: dict[Size, int] = {}
        sources: dict[Size, str] = {}
        for storage, name, axis, dim in self._sized_axes:
            if type(dim) is Size and dim not in sizes:
                sizes[dim], sources[dim] = inputs[name].shape[axis], storage.name
                if sizes[dim] > dim.max:
                    raise ValueError(
                        f"{storage.name} has length {sizes[dim]} along axis {axis}, "
                        f"and the maximum of {dim} is {dim.max}"
                    )
        for storage, name, axis, dim in self._sized_axes:
            if (length := inputs[name].shape[axis]) != dim.at(sizes):
                origin = " and ".join(sorted({sources[each] for each in dim.variables}))
                raise ValueError(
                    f"{storage.name} has length {length} along axis {axis}, "
                    f"but {origin} makes {dim} equal {dim.at(sizes)}"
                )
        for command in self._pruned:
            command.bind(self._resources.target, lambda storage: 0, sizes)
        return sizes


def _may_fit(shape: tuple[int, ...], wanted: tuple[int | Size, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        have == want or isinstance(want, Size) for have, want in zip(shape, wanted, strict=True)
    )
