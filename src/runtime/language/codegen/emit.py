"""Writes a typed tree as C++ functions, which use the types and functions in `include/`."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from runtime.language import tree
from runtime.language.analysis.bounds import weight
from runtime.language.analysis.divergence import GroupFacts, group_facts
from runtime.language.analysis.lockstep import LockstepLoop, Steps
from runtime.language.analysis.summary import Summary
from runtime.language.intervals import interval, within
from runtime.language.operations import COMPARISONS, OPERATORS
from runtime.language.types import FLOAT32, FLOAT64, INT32, INT64, Type
from runtime.model.storage import packed_strides

_SPELLINGS = {
    "widen": "f64({})",
    "whole_part": "whole_part({})",
    "not": "!{}",
    "select": "({} ? {} : {})",
    "order": "order({}, {})",
    "pick_lesser": "lesser({}, {})",
    "pick_greater": "greater({}, {})",
    "multiply_add": "multiply_add({}, {}, {})",
    "real": "{}.first",
    "imag": "{}.second",
    "complex": "c128{{{}, {}}}",
    "python_divide": "python_divide({}, {})",
    "item": "item",
    "rank": "group.rank",
    "rank_in_group": "group.rank_in_group",
    "active_count": "group.active_count",
    "active_item": "group.active_item({})",
    "is_device": "bool(AB_ON_DEVICE)",
}
_DIVISIONS = ("floor_divide", "remainder")
"""In 64 bits these do not vectorise on the host, and take a GPU many instructions."""
_SHORT_LOOP = 64  # iterations; a loop this short does not test for a failure, so that it unrolls
_TIGHT_LOOP = 8  # operations
VARIANTS = ("CHECKED", "UNCHECKED", "INTERIOR")
"""The forms of an item's function: `Variant` in memory.hpp."""


def stored_type(type: Type) -> str:
    return "bf16" if type.bfloat else f"{type.kind}{8 * type.size}"


def value_type(type: Type) -> str:
    return "bool" if type.kind == "b" else stored_type(FLOAT32 if type.half else type)


def _literal(constant: tree.Constant) -> str:
    value, type = constant.value, constant.type
    if type.kind == "b":
        return "true" if value else "false"
    if type.kind == "c":
        parts = (_literal(tree.Constant(each, type.part)) for each in (value.real, value.imag))
        return f"{value_type(type)}{{{', '.join(parts)}}}"
    if type.kind == "f":
        if value and not 1e-37 < abs(value) < math.inf:
            (bits,) = struct.unpack("<Q", struct.pack("<d", value))
            return f"{value_type(type)}(bits_as<f64>({bits:#x}ull))"
        return repr(value) + ("" if type.size == 8 else "f")
    if type.size < 8:
        return f"{value_type(type)}({value})"
    if value == INT64.values[0]:
        return "lowest<i64>()"
    return f"{value}{'ull' if type.kind == 'u' else 'll'}"


def _rounded(text: str, type: Type) -> str:
    return f"round_to_{'bfloat' if type.bfloat else 'half'}({text})" if type.half else text


def converted(text: str, source: Type, target: Type) -> str:
    if target.half and target != source:
        wide = FLOAT32 if target.bfloat or value_type(source) == "f32" else FLOAT64
        return _rounded(converted(text, source, wide), target)
    if value_type(source) == value_type(target):
        return text
    if target.kind == "c":
        return f"to_complex<{value_type(target.part)}>({text})"
    if source.kind == "c":
        return f"is_nonzero({text})"
    if target.kind == "b":
        return f"({text} != 0)"
    if source.kind == "f" and target.integral:
        return f"to_integer<{value_type(target)}>({text})"
    return f"{value_type(target)}({text})"


def expression(node: tree.Expression) -> str:
    match node:
        case tree.Constant():
            return _literal(node)
        case tree.Variable():
            return node.name
        case tree.Index():
            return f"index.along[{node.axis}]"
        case tree.Scalar():
            return f"scalar_s{node.position}" + ("" if node.axis is None else f"x{node.axis}")
    operands = list(map(expression, node.operands))
    if node.operation == "cast":
        return converted(operands[0], node.operands[0].type, node.type)
    if node.operation == "truncate":
        return f"truncated<{value_type(node.type)}>({operands[0]})"
    return _rounded(_operation(node, operands), node.type)


def _operation(node: tree.Apply, operands: list[str]) -> str:
    name = node.operation
    if name in _SPELLINGS:
        return _SPELLINGS[name].format(*operands)
    if name in _DIVISIONS and node.type.signed_64 and _fit_32_bits(node, *node.operands):
        return f"i64(np_{name}(i32({operands[0]}), i32({operands[1]})))"
    native = name in COMPARISONS or (name in OPERATORS and node.type.kind == "f")
    # A product is always a call, since host.hpp may have to guard its rounding.
    if native and name != "multiply" and (symbol := OPERATORS[name].symbol):
        return f"({operands[0]} {symbol} {operands[1]})"
    prefix = "" if name.startswith(("math_", "wide_")) else "np_"
    return f"{prefix}{name}({', '.join(operands)})"


def _fit_32_bits(*values: tree.Expression) -> bool:
    return all(within(interval(each), INT32) for each in values)


def _memory(memory: tree.Memory) -> str:
    if memory.space == "identity":
        return f"Identity<{memory.lengths[0]}>{{}}"
    if memory.space == "argument":
        return f"{tree.stem(memory.name)}_b{memory.position}"
    return f"{memory.space}_m{-memory.position}"


def _arrays(block: tree.Block, space: str) -> list[tree.Memory]:
    return list(dict.fromkeys(e.memory for e in tree.accesses(block) if e.memory.space == space))


def _array(memory: tree.Memory, copies: str) -> str:
    """Declares the elements of an array that the kernel makes."""
    count = f"{math.prod(memory.lengths)} * {copies}"
    declaration = f"{stored_type(memory.type)} {_memory(memory)}_data[{count}]"
    return f"AB_SHARED {declaration};" if memory.space == "local" else f"{declaration}{{}};"


def _view(memory: tree.Memory, first: str = "0", gap: str = "1") -> str:
    """Declares a view of one copy of those elements, which lie `gap` apart from `first` on."""
    name, lengths = _memory(memory), ", ".join(map(str, memory.lengths))
    strides = ", ".join(f"{each} * {gap}" for each in packed_strides(memory.lengths))
    type = f"View<{stored_type(memory.type)}, {memory.ndim}, false>"
    return f"const {type} {name} = {{{name}_data + {first}, {{{lengths}}}, {{{strides}}}}};"


def _is_tight_count(loop: tree.For) -> bool:
    """Whether it has an atomic, and so stays scalar, and little else beside the loop's own test."""
    plain = not any(map(tree.blocks, loop.body)) and sum(map(weight, loop.body)) <= _TIGHT_LOOP
    return plain and any(each.atomic for each in tree.accesses(loop.body))


def braced(head: str, lines: list[str], end: str = "}") -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), end]


@dataclass(frozen=True)
class _BlockWriter:
    reducers: dict[int, str]
    redundant: Set[int] = frozenset()
    """The checks to leave out."""
    group: GroupFacts | None = None
    in_item_loop: bool = False

    def _no_failure(self, loop: tree.For | tree.While) -> str:
        """A failure ends a loop. One that may hold a barrier must end in all threads at once."""
        uniform = self.group and id(loop) in self.group.uniform
        return "group_continues(group, trips)" if uniform else "!failure"

    def _is_per_item(self, holder: tree.Variable | tree.Memory | None) -> bool:
        return bool(self.group and holder in self.group.per_item)

    def function(self, block: tree.Block, *parameters: tree.Variable) -> list[str]:
        """Variables are all declared first, so that a `goto` never passes a declaration."""
        lines = []
        for each in [e for e in tree.mentioned(block) if e not in parameters]:
            lines.append(f"{value_type(each.type)} {each.name}{{}};")
            if self._is_per_item(each):
                lines.append(f"{value_type(each.type)} all_{each.name}[ITEMS]{{}};")
        for memory in _arrays(block, "private"):
            lines += _array(memory, "ITEMS" if self._is_per_item(memory) else "1"), _view(memory)
        return lines + self._block(block)

    def strip(self, steps: Steps, counters: tuple[tree.Variable, ...] = ()) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, LockstepLoop):
                inside = self.strip(step.steps, (*counters, step.loop.counter))
                lines += [f"i64 {step.loop.counter.name};", *braced(self._range(step.loop), inside)]
            else:
                head = "strip.each([&](auto index, i64 item, u32& failure, i64 lane) AB_LAMBDA"
                lines += braced(head, self._step(step, counters), "});")
        return lines

    def _step(self, block: tree.Block, counters: tuple[tree.Variable, ...]) -> list[str]:
        """Variables are kept in arrays between steps. The compiler drops those never read back."""
        inside = list(tree.statements(block))
        buffers = map(_memory, _arrays(block, "argument"))
        states = dict.fromkeys(
            f"state_r{e.position}" for e in inside if isinstance(e, tree.Combine)
        )
        variables = [each.name for each in tree.mentioned(block) if each not in counters]
        return [
            "const bool live = !failure;",
            *(f"auto& {name} = own(all_{name}, lane);" for name in buffers),
            *(_view(each, "lane", "S::WIDTH") for each in _arrays(block, "private")),
            *(f"auto {name} = all_{name}[lane];" for name in variables),
            *(f"auto {name} = strip.get(all_{name}, lane, live);" for name in states),
            *self._block(block),
            *(f"all_{each.name}[lane] = {each.name};" for each in tree.assigned(block)),
            *(f"if (live) strip.set(all_{name}, lane, {name});" for name in states),
        ]

    def _block(self, block: tree.Block) -> list[str]:
        write = self._for_whole_group if self.group and not self.in_item_loop else self._statement
        return [line for statement in block for line in write(statement)]

    def _for_whole_group(self, statement: tree.Statement) -> list[str]:
        """A statement outside the loops over a group, which the host runs once for all items."""
        lines, target = self._statement(statement), tree.target(statement)
        match statement:
            case tree.Access("store", memory) if self._is_per_item(memory):
                view = _view(memory, f"lane * {math.prod(memory.lengths)}")
                return braced("for (i64 lane = 0; lane < ITEMS; ++lane)", [view, *lines])
            case tree.Assign() | tree.Access() if target and self._is_per_item(target):
                return [*lines, f"spread(all_{target.name}, {target.name});"]
            case tree.Require(condition, check) if lines:
                return [f"group.require_all(first_check + {check}, {expression(condition)});"]
        return lines

    def _item_loop(self, loop: tree.ForItems) -> list[str]:
        """Each per-item name is declared again, as the current item's own copy."""
        k = loop.counter.name
        lines = [f"u32& failure = group.failure({k});"]
        for each in filter(self._is_per_item, tree.mentioned(loop.body)):
            lines.append(f"auto& {each.name} = all_{each.name}[group.lane({k})];")
        for memory in filter(self._is_per_item, _arrays(loop.body, "private")):
            lines.append(_view(memory, f"group.lane({k}) * {math.prod(memory.lengths)}"))
        lines += replace(self, in_item_loop=True)._block(loop.body)
        return braced(f"for ({k} = 0; {k} < group.active_count; ++{k})", lines)

    def _statement(self, statement: tree.Statement) -> list[str]:
        match statement:
            case tree.Assign():
                return [f"{statement.target.name} = {expression(statement.value)};"]
            case tree.Access():
                return [self._access(statement)]
            case tree.Require(condition=condition, check=check):
                line = f"require(failure, first_check + {check}, {expression(condition)});"
                return [] if check in self.redundant else [line]
            case tree.Combine(position=position):
                reducer, state = self.reducers[position], f"state_r{position}"
                lifted = f"{reducer}::lift({', '.join(map(expression, statement.operands))})"
                return [f"if (!failure) {state} = {reducer}::fold({state}, {lifted});"]
            case tree.Steer():
                return [f"if (!failure) steer({', '.join(map(expression, statement.operands))});"]
            case tree.Barrier():
                return ["barrier();"]
            case tree.If():
                test, other = expression(statement.condition), self._block(statement.otherwise)
                lines = braced(f"if ({test})", self._block(statement.body))
                return lines + (braced("else", other) if other else [])
            case tree.For():
                head, body = self._range(statement), self._block(statement.body)
                if not _is_tight_count(statement):
                    return braced(head, body)
                host = "#pragma GCC unroll 4", self._range(statement, flagged=True)
                return ["#if AB_ON_DEVICE", head, "#else", *host, "#endif", *braced("", body)]
            case tree.ForItems():
                return self._item_loop(statement)
            case tree.While():
                lines = ["keep_loop();", *self._block(statement.body)]
                return braced(f"while ({self._no_failure(statement)})", lines)
            case tree.Jump():
                return [f"{statement.keyword};"]
            case tree.Labelled():
                return [*braced("", self._block(statement.body)), f"end{statement.label}:;"]
            case tree.Leave():
                return [f"goto end{statement.label};"]

    def _access(self, access: tree.Access) -> str:
        memory = _memory(access.memory)
        arguments = ", ".join([memory, *map(expression, access.indices)])
        checked = access.check and access.check not in self.redundant
        place = f"checked(failure, first_check + {access.check}, " if checked else "at("
        place += f"{arguments})"
        old = access.target and access.target.name
        if access.value is None:
            return f"{old} = {access.action}({memory}, {place});"
        value = expression(access.value)
        if access.expected:
            effect = (
                f"{old} = atomic_replace({memory}, place, {expression(access.expected)}, {value})"
            )
        elif old:
            local = "true" if access.memory.space == "local" else "false"
            effect = f"{old} = {access.action}<{local}>({memory}.data + i64(place.offset), {value})"
        else:
            effect = f"store({memory}, place, {value})"
        # A failed item keeps its private arrays up, since they may steer it past barriers.
        private = access.memory.space == "private"
        allowed = "place.inside" if private else f"!failure || is_register({memory})"
        return f"if (Place place = {place}; {allowed}) {effect};"

    def _range(self, loop: tree.For, flagged: bool = False) -> str:
        """A `flagged` loop tests a variable: GCC drops the pragmas of one whose test has a call."""
        k, start, stop, step = map(expression, (loop.counter, loop.start, loop.stop, loop.step))
        test, onward = f"before({k}, {stop}, {step})", f"{k} = advance({k}, {stop}, {step})"
        match loop.stop, loop.step:
            case tree.Constant(int(last)), tree.Constant(int(by)) if last + by in INT64.values:
                onward = f"{k} += {step}"
            case _, tree.Constant(1 | -1):
                onward = f"{k} += {step}"
        if not loop.at_most(_SHORT_LOOP):
            test += f" && {self._no_failure(loop)}"
        if flagged:
            return f"for (bool more = ({k} = {start}, {test}); more; {onward}, more = {test})"
        return f"for ({k} = {start}; {test}; {onward})"


def reducer(fold: tree.Reduction, name: str) -> tuple[str, list[str]]:
    """A reducer's C++ type. For a user's reducer that is `name`, and the lines define it."""
    rule, type = fold.rule, value_type(fold.operand)
    if isinstance(rule, tree.CustomRule):
        signature = f"{type} fold({type} {rule.left.name}, {type} {rule.right.name})"
        body = [
            *_BlockWriter({}).function(rule.body, rule.left, rule.right),
            f"return {expression(rule.result)};",
        ]
        members = [
            f"static AB_INLINE {type} identity() {{ return {expression(rule.identity)}; }}",
            *braced(f"static AB_INLINE {signature}", ["constexpr u32 failure = 0;", *body]),
        ]
        return name, braced(f"struct {name} : Plain<{type}>", members, "};")
    if type == "bool":
        return {"Sum": "Max", "Prod": "Min"}.get(rule, rule) + "<u8>", []
    return "CompensatedSum" if fold.is_compensated else f"{rule}<{type}>", []


def result(fold: tree.Reduction, reducer: str, state: str) -> str:
    """The value to store in a reducer's result, given its final state."""
    source = INT64 if fold.gives_index else fold.operand
    value = f"{value_type(source)}({reducer}::result({state}))"
    return converted(value, source, fold.result)


class KernelWriter:
    """Writes one kernel's functions, which take its buffers, scalars and reducers' states."""

    def __init__(self, summary: Summary, name: str) -> None:
        self.name, self._summary, kernel = name, summary, summary.kernel
        written = {e.position: reducer(e, f"{name}r{e.position}") for e in kernel.reductions}
        self.reducers = {position: type for position, (type, _) in written.items()}
        self._definitions = [line for _, lines in written.values() for line in lines]
        group = group_facts(kernel) if kernel.group_size else None
        self._writer = _BlockWriter(self.reducers, summary.proof.redundant, group)

    def function_name(self, variant: str, strip: bool = False) -> str:
        if variant == "INTERIOR" and not (strip or self._summary.has_boundary):
            variant = "UNCHECKED"
        return f"{self.name}_{variant.lower()}{'_strip' * strip}"

    def functions(self, strips: Sequence[str]) -> list[str]:
        """One function for a work group, or else one for each variant and each of `strips`."""
        summary, kernel, lines = self._summary, self._summary.kernel, self._definitions.copy()
        if kernel.group_size:
            body = ["u32& failure = group.failure(0);", "u32 trips = 0;"]
            body.append(f"constexpr int ITEMS = Group<{kernel.group_size}>::ITEMS;")
            body += _local_memory(kernel.body) + self._writer.function(kernel.body)
            return lines + self._function(self.name, f"Group<{kernel.group_size}> group", body)
        first = f"Index<{max(kernel.rank, 1)}> index, i64 item, u32& failure"
        blocks = (kernel.body, summary.proof.unchecked, summary.interior)
        for name, block in dict(
            zip(map(self.function_name, VARIANTS), blocks, strict=True)
        ).items():
            lines += self._function(name, first, self._writer.function(block))
        for variant in strips:
            form = summary.lockstep if variant == "INTERIOR" else summary.boundary_lockstep
            body = ["const auto index = strip.first;", "constexpr u32 failure = 0;"]
            for each in tree.mentioned(form.block):
                body.append(f"Column<{value_type(each.type)}, S::WIDTH> all_{each.name};")
            body += [_array(each, "S::WIDTH") for each in _arrays(form.block, "private")]
            body += self._writer.strip(form.steps)
            lines += self._function(self.function_name(variant, True), "S& strip", body, strip=True)
        return lines

    def _function(self, name: str, first: str, body: list[str], strip: bool = False) -> list[str]:
        summary, prefix = self._summary, "all_" * strip
        classes = ["S"] * strip + [f"B{number}" for number in range(len(summary.uses))]
        parameters = [first, "u32 first_check"]
        parameters += [f"B{n}& {prefix}{_memory(use.memory)}" for n, use in enumerate(summary.uses)]
        parameters += [f"{value_type(each.type)} {expression(each)}" for each in summary.scalars]
        for position in self.reducers:
            classes.append(f"R{position}")
            parameters.append(f"R{position}& {prefix}state_r{position}")
        template = f"template <class {', class '.join(classes)}>" if classes else ""
        return [template, *braced(f"AB_INLINE void {name}({', '.join(parameters)})", body), ""]


def _local_memory(block: tree.Block) -> list[str]:
    lines: list[str] = []
    for memory in _arrays(block, "local"):
        lines += _array(memory, "1"), _view(memory), f"clear({_memory(memory)}_data);"
    return [*lines, "barrier();"] if lines else []
