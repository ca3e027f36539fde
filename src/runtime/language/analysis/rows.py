"""Whether each item of a kernel keeps to one row of a batch, in all the buffers that hold rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set

from runtime.language import tree
from runtime.language.analysis.integer_flow import Evaluated, IntegerFlow, PathState
from runtime.language.analysis.linear import Linear


class _RowFinder(IntegerFlow):
    def __init__(self, axes: Mapping[int, int]) -> None:
        super().__init__()
        self.rows: set[Linear] = set()
        self._axes = axes
        self._results: dict[Hashable, Linear] = {}
        self._steps: set[Hashable] = set()  # the symbols that change from pass to pass of a loop
        self.visits_many = False

    def access(
        self, access: tree.Access, indices: list[Linear | None], path: PathState
    ) -> tree.Access:
        if access.memory.space == "argument" and access.memory.position in self._axes:
            row = indices[self._axes[access.memory.position]] or self.fresh()
            self.rows.add(row)
            self.visits_many |= not row.varying or not self._steps.isdisjoint(row.varying)
        return access

    def repeat(self, loop: tree.AnyLoop, span: Linear | None, path: PathState) -> tree.Block:
        if not isinstance(loop, tree.ForItems):
            changed = [*tree.assigned(loop.body), getattr(loop, "counter", None)]
            self._steps.update(
                *(path.forms[each].varying for each in changed if each in path.forms)
            )
        return super().repeat(loop, span, path)

    def operation(
        self, apply: tree.Apply, forms: list[Linear | None], path: PathState
    ) -> Evaluated:
        """One operation on the same integers, such as `i // width`, is one symbol each time."""
        if None in forms or not apply.type.integral:
            return Evaluated(apply, None)
        key = apply.operation, apply.type, *forms
        if key not in self._results:
            self._results[key] = result = self.fresh(data=False)
            if any(not self._steps.isdisjoint(form.varying) for form in filter(None, forms)):
                self._steps.update(result.varying)
        return Evaluated(apply, self._results[key])


def affects_results(kernel: tree.Tree, given: Set[Hashable], exempt: Set[tuple[int, int]]) -> bool:
    """Whether a value from `given` is stored, or is an index along an axis that is not `exempt`
    (by its argument's position and its number). Comparing it, as with a bound, does not count."""
    derived, steps = set(given), list(tree.statements(kernel.body))

    def is_derived(value: tree.Expression | None) -> bool:
        if isinstance(value, tree.Apply):
            return value.type.kind != "b" and any(map(is_derived, value.operands))
        return value in derived

    assignments = [each for each in steps if isinstance(each, tree.Assign)]
    while found := {each.target for each in assignments if is_derived(each.value)} - derived:
        derived |= found
    for access in steps:
        if isinstance(access, tree.Access) and access.memory.space == "argument":
            position = access.memory.position
            within = [
                index for k, index in enumerate(access.indices) if (position, k) not in exempt
            ]
            if any(map(is_derived, [access.value, *within])):
                return True
    return False


def keeps_to_one_row(kernel: tree.Tree, axes: Mapping[int, int]) -> bool:
    """`axes` gives the axis of the rows for each such argument, by its position."""
    finder = _RowFinder(axes)
    finder.block(kernel.body, PathState())
    # A work group's items lose their variables' forms at each barrier, so rows cannot be compared.
    return bool(len(finder.rows) <= 1 or kernel.group_size) and not finder.visits_many
