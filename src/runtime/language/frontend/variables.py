"""A function's local names: what assigning one emits, and what reading one gives.

A name for an array is a reference, as in Python. It is made of ordinary variables: the view's
starts and lengths, and a tag that tells which memory it is in. A new array goes in memory that
belongs to the name it is first given. If a loop reuses that memory while another name still refers
to the old array, that name gets a copy instead, which is its *twin* for as long as both last.

Reuse is noticed only by locals. So no view may wait in a Python variable of ours while a name is
assigned: it must be put in a hidden local first, with `hold`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from runtime.language import tree
from runtime.language.frontend import checks, definitions
from runtime.language.frontend.arrays import copies, views
from runtime.language.frontend.definitions import (
    UNASSIGNED,
    WITHOUT_ITEMS,
    Definition,
    Findings,
    Layout,
    Reaching,
    unassigned,
)
from runtime.language.frontend.outside import FixedLengths, OutsideValues
from runtime.language.frontend.tree_builder import UNCHANGING, TreeBuilder
from runtime.language.frontend.values import (
    Either,
    Held,
    ListDisplay,
    Private,
    Value,
    Vector,
    View,
    describe,
    is_array,
    mapped,
    rebuilt,
)
from runtime.language.intervals import growth, interval, within
from runtime.language.operations import FALSE, TRUE, apply_operator, cast, common, constant, select
from runtime.language.types import BOOL, INT, Refusal, Type

RESULT = "return"
_MOST_LAYOUTS = 32  # for one name; slicing it with a step, round a loop, would never end


class Variables(TreeBuilder):
    def __init__(
        self, known: Findings, outside: OutsideValues, lengths: FixedLengths, grouped: bool
    ) -> None:
        super().__init__(known, outside, lengths, grouped)
        self.in_item_loop = False
        self._merges: dict[Definition, list[Type]] = {}
        for definition, type in known.merges:
            self._merges.setdefault(definition, []).append(type)

    def _variable(self, local: Hashable, name: str, type: Type) -> tree.Variable:
        return tree.Variable(self.identifier((local, type), name), type)

    def _part(self, local: Hashable, name: str) -> tree.Variable:
        return replace(self._variable(local, name, INT), role="array")

    def _flag(self, name: str) -> tree.Variable:
        return self._variable((self.frame.path, unassigned(name)), name, BOOL)

    def declare(self, name: str) -> None:
        """Start a function's local as not assigned."""
        self.frame.reaching = self.frame.reaching | {unassigned(name): UNASSIGNED}
        if (self.frame.path, name) in self.known.flagged:
            self.emit(tree.Assign(self._flag(name), FALSE))

    def read(self, name: str) -> Value:
        doubt = self.frame.reaching.get(unassigned(name))
        if doubt and not (self.in_item_loop and doubt == WITHOUT_ITEMS):
            self.found.flagged.add((self.frame.path, name))
            problem = f"read the variable {name!r} before assigning to it"
            self.require([checks.Requirement(self._flag(name), UnboundLocalError, problem)])
        return self._read((self.frame.path, name), name, self.frame.names[name])

    def _read(self, local: Hashable, name: str, value: Value) -> Value:
        if isinstance(value, tuple):
            return rebuilt(value, [self._read((local, at), name, e) for at, e in enumerate(value)])
        reaching = self.frame.reaching.get(local)
        if not reaching:
            return value
        if any(each.layout for each in reaching):
            return self._read_array(local, name)
        return self._read_number(local, name)

    def _read_number(self, local: Hashable, name: str) -> tree.Expression:
        reaching = self.frame.reaching[local]
        type = common([(each.type, each.interval) for each in reaching])
        self.found.merges |= {(each, type) for each in reaching if each.type != type}
        # Intervals are dropped at a merge: round a loop they could grow in every attempt.
        span = next(iter(reaching)).interval if len(reaching) == 1 else None
        return replace(self._variable(local, name, type), interval=span)

    def _read_array(self, local: Hashable, name: str) -> Value:
        reaching, tags = self.frame.reaching[local], self.found.tags[local]
        layouts = sorted({each.layout for each in reaching if each.layout}, key=tags.index)
        if not all(each.layout for each in reaching):
            raise Refusal(
                f"{_label(name)} is a number on one path and an array on another: "
                "make it an array on all of them, as with np.zeros(3)"
            )
        self.found.copied |= {(local, e.line, e.layout) for e in reaching if e.overwritten}
        options = []
        for layout in layouts:
            tag, count = tags.index(layout), len(views.lengths_of(self, layout.memory))
            if (local, tag, 0) not in self.frame.reaching:  # only an earlier attempt made it
                continue
            parts = [
                self._read_part((local, tag, place), name)
                for place in range(count + len(layout.axes))
            ]
            view = View(
                layout.memory, layout.axes, tuple(parts[:count]), tuple(parts[count:]), layout.fresh
            )
            options.append((apply_operator("equal", self._tag(local, name), constant(tag)), view))
        return views.either(options, _label(name))

    def _read_part(self, local: Hashable, name: str) -> tree.Expression:
        first, *others = self.frame.reaching[local]
        if first.literal and all(each.literal == first.literal for each in others):
            return first.literal
        return replace(self._part(local, name), interval=None if others else first.interval)

    def _define_part(self, local: Hashable, name: str, value: tree.Expression) -> None:
        frame, literal = self.frame, value if isinstance(value, UNCHANGING) else None
        definition = Definition(local, 0, INT, interval(value), literal=literal)
        frame.reaching = frame.reaching | {local: frozenset([definition])}
        self.emit(tree.Assign(self._part(local, name), cast(value, INT)))

    def _tag(self, local: Hashable, name: str) -> tree.Variable:
        return self._part((local, "tag"), name)

    def bound_totals(self, loop: tree.AnyLoop, before: Reaching) -> None:
        """After a loop, work out the interval of each integer that it only added to.

        So the mean of nine pixels is known to fit a pixel, and needs no check.
        """
        frame = self.frame
        for name in frame.names:
            local = frame.path, name
            first = before.get(local, frozenset())
            after = frame.reaching.get(local, first)
            types = {each.type for each in after - first}
            # With several values before it, an outer loop could grow the interval in every attempt.
            if len(first) != 1 or len(types) != 1 or not (type := types.pop()).integral:
                continue
            if any(each.layout for each in first | after):
                continue
            total, (low, high) = self._variable(local, name, type), next(iter(first)).interval
            added = growth((loop,), total)
            if added and any(added) and within(span := (low + added[0], high + added[1]), type):
                self._define(local, name, replace(total, interval=span))

    def from_buffer(self, name: str) -> bool:
        """Whether Python could still have a 0-d array under this name."""
        return any(
            each.from_buffer for each in self.frame.reaching.get((self.frame.path, name), ())
        )

    def bind(self, name: str, value: Value, *, once: bool) -> None:
        """Assign to a local. If it is assigned only `once`, a simple value needs no variable."""
        names, once = self.frame.names, once and not self.frame.unrolling
        names[name] = self._bound((self.frame.path, name), name, value, names.get(name), once)
        if self.frame.reaching.get(unassigned(name)):
            self.frame.reaching = self.frame.reaching | {unassigned(name): frozenset()}
            if (self.frame.path, name) in self.known.flagged:
                self.emit(tree.Assign(self._flag(name), TRUE))

    def _define(
        self, local: Hashable, name: str, value: tree.Expression, from_buffer: bool = False
    ) -> tree.Variable:
        frame, variable = self.frame, self._variable(local, name, value.type)
        span = interval(value)
        definition = Definition(local, frame.line, value.type, span, from_buffer)
        frame.reaching = frame.reaching | {local: frozenset([definition])}
        self.emit(tree.Assign(variable, cast(value, value.type)))
        held = value if isinstance(value, tree.Constant) else replace(variable, interval=span)
        for type in sorted(self._merges.get(definition, ()), key=repr):
            self.emit(tree.Assign(self._variable(local, name, type), self.merged(held, type)))
        return variable

    def _bound(
        self, key: Hashable, name: str, value: Value, old: Value | None, once: bool
    ) -> Value:
        if isinstance(value, Held):
            value = self.released(value)
        if from_buffer := isinstance(value, tree.Memory) and not once and not value.ndim:
            value = self.number(value)
        if once and isinstance(value, UNCHANGING | tree.Memory):
            return value
        if isinstance(old, tree.Variable | View | Either | None):
            if isinstance(value, tree.Expression):
                return self._define(key, name, value, from_buffer)
            if once and name == RESULT and isinstance(value, Vector):
                return self.all_saved(value)
            if is_array(value) or isinstance(value, ListDisplay):
                return self._define_array(key, name, value)
        if isinstance(value, tuple) and not isinstance(value, ListDisplay):
            olds = rebuilt(value, [None] * len(value)) if old is None else old  # type: ignore[list-item]
            if isinstance(olds, tuple) and type(olds) is type(value) and len(olds) == len(value):
                pairs = enumerate(zip(value, olds, strict=True))
                return rebuilt(value, [self._bound((key, k), name, *e, once) for k, e in pairs])
        if old is not None and old != value:
            raise Refusal(
                f"{_label(name)} is {describe(old)} elsewhere, and {describe(value)} here: "
                "use another name"
            )
        return value

    def _define_array(
        self, local: Hashable, name: str, value: Value, passing: bool = False
    ) -> Value:
        """A `passing` local is one of `hold`'s."""
        given: Sequence[tuple[tree.Expression, Value]] = [(TRUE, value)]
        if isinstance(value, tree.Memory | View | Either):
            given = [(self.saved(e), self.all_saved(v)) for e, v in views.options(self, value)]
        by_layout, before = defaultdict(list), self.frame.reaching
        for condition, each in given:
            view = self.only_if(condition, partial(self._lasting, local, name, each, passing))
            by_layout[Layout(view.memory, view.axes, view.fresh)].append((condition, view))
        if len(given) > 1:  # memory is reused on only some paths, so it may keep its twins
            self.frame.reaching = definitions.join(before, self.frame.reaching)
        tags = self.found.tags.get(local, ())
        self.found.tags[local] = tags = (*tags, *[e for e in by_layout if e not in tags])
        if len(tags) > _MOST_LAYOUTS:
            raise Refusal(f"{_label(name)} can be over {_MOST_LAYOUTS} kinds of view: keep indices")
        choices = []
        for layout, alike in by_layout.items():
            tag, conditions = tags.index(layout), [condition for condition, _ in alike]
            choices += [(condition, constant(tag)) for condition in conditions]
            for place, parts in enumerate(
                zip(*[v.starts + v.shape for _, v in alike], strict=True)
            ):
                part = _chosen(list(zip(conditions, parts, strict=True)))
                self._define_part((local, tag, place), name, part)
        self.emit(tree.Assign(self._tag(local, name), _chosen(choices)))
        made = [Definition(local, self.frame.line, INT, (0, 0), layout=e) for e in by_layout]
        self.frame.reaching = self.frame.reaching | {local: frozenset(made)}
        return self._read_array(local, name)

    def _lasting(self, local: Hashable, name: str, value: Value, passing: bool) -> View:
        """The view that a local keeps: the same one, or one of the local's own memory."""
        frame, twin = self.frame, None
        if isinstance(value, View):
            copied = (
                local,
                frame.line,
                Layout(value.memory, value.axes, False),
            ) in self.known.copied
            copied |= isinstance(value.memory, Private) and value.memory.passing
            if passing if value.fresh else not copied:
                return value
            twin = None if value.fresh else value.memory
        source = value
        if isinstance(value, View) and not all(isinstance(e, tree.Constant) for e in value.shape):
            source = views.whole(self, value.memory)  # a slice of any length keeps all of its array
        lengths, type = copies.needed_for(self, source)
        own = Private((frame.path, local), name, lengths, type, passing)
        if "break" not in frame.exits and definitions.is_shared(frame.reaching, own, local):
            own = replace(own, key=self.unique_key())  # outside a loop, new memory needs no twin
        twins = definitions.twins(frame.reaching, twin) | {twin} if twin else set()
        frame.reaching = definitions.after_reuse(frame.reaching, own, local)
        view = views.whole(self, own)
        copies.initialise(self, view, source)
        frame.reaching = definitions.linked(frame.reaching, own, twins - {own})
        if isinstance(value, View) and source is not value:
            return replace(value, memory=own, fresh=False)
        return view

    def all_saved(self, value: Value) -> Value:
        """Save every number in it, so that later assignments do not affect it."""

        def saved(leaf: Value) -> Value:
            match leaf:
                case Vector():
                    return views.map_elements(self.saved, leaf.elements)
                case View():
                    starts, shape = (tuple(map(self.saved, e)) for e in (leaf.starts, leaf.shape))
                    return replace(leaf, starts=starts, shape=shape)
            return self.saved(leaf) if isinstance(leaf, tree.Expression) else leaf

        return mapped(saved, value)

    def hold(self, value: Value, *, shared: bool = False) -> Value:
        """Keep a value while names are assigned, as in `a, b = b, a`. See `released`.

        If it is `shared`, a new array in it is made just once, however many names it then gets.
        """

        def kept(part: Value, passing: bool) -> Value:
            new = not passing and isinstance(part, Vector | ListDisplay)
            if new or isinstance(part, View | Either | Held):
                self._define_array(
                    local := self.unique_key(), "array", self.released(part), passing
                )
                return Held(local)
            if isinstance(part, tuple):
                return rebuilt(part, [kept(each, passing) for each in part])
            return self.all_saved(part)

        # The first round reuses no memory that a name can refer to, and the second may.
        value = kept(value, passing=True)
        return kept(value, passing=False) if shared else value

    def released(self, value: Value) -> Value:
        """What was held, for use before any other name is assigned."""
        return mapped(
            lambda e: self._read_array(e.local, "array") if isinstance(e, Held) else e, value
        )

    def returned(self, result: Value) -> Value:
        """A function's result. The arrays that the function made are new to its caller."""
        seen: set[object] = set()

        def handed_over(leaf: Value) -> Value:
            if not isinstance(leaf, View | Either):
                return leaf
            options = views.options(self, leaf)
            own = {
                view.memory
                for _, view in options
                if isinstance(view.memory, Private) and view.memory.key[0] == self.frame.path
            }
            if own & seen:
                raise Refusal("it returns two views of an array that it made: return a .copy()")
            seen.update(own)
            fresh = [(when, replace(view, fresh=view.memory in own)) for when, view in options]
            return views.either(fresh, "the result")

        return mapped(handed_over, result)


def _label(name: str) -> str:
    return "the result" if name == RESULT else repr(name)


def _chosen(choices: Sequence[tuple[tree.Expression, tree.Expression]]) -> tree.Expression:
    """The value beside the one condition that holds."""
    *others, (_, result) = choices
    for condition, value in others:
        result = result if value == result else select(condition, value, result)
    return result
