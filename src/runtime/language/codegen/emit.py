"""Writes typed trees as C++ functions, in the vocabulary of the headers beside this file."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Set

from runtime.language.analysis.divergence import check_group
from runtime.language.analysis.lockstep import Lockstep, Steps, Together
from runtime.language.analysis.summary import Body
from runtime.language.tree import (
    Access,
    Apply,
    Assign,
    Barrier,
    Block,
    Combine,
    Constant,
    Expression,
    Fold,
    For,
    If,
    Index,
    Items,
    Jump,
    Leave,
    Loop,
    Memory,
    Operator,
    Scalar,
    Scope,
    Statement,
    Steer,
    Variable,
    assigned,
    mentioned,
    statements,
    stem,
)
from runtime.language.types import FLOAT16, FLOAT32, FLOAT64, INT64, Type

_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_FLOAT_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_SPELLINGS = {
    "not": "!{}",
    "select": "({} ? {} : {})",
    "order": "order({}, {})",
    "pick_lesser": "lesser({}, {})",
    "pick_greater": "greater({}, {})",
    "multiply_add": "multiply_add({}, {}, {})",
    "item": "item",
    "rank": "group.rank",
    "rank_in_group": "group.rank_in_group",
    "active_count": "group.active_count",
    "active_item": "group.active_item({})",
    "is_device": "bool(AB_ON_DEVICE)",
}
_SHORT_LOOP = 64  # trips; such a loop ends soon enough after a fault, and unrolls better untested


def stored_type(type: Type) -> str:
    if type.opaque:
        return "b128" if type.size == 16 else f"u{8 * type.size}"
    return f"{type.kind}{8 * type.size}"


def value_type(type: Type) -> str:
    return "bool" if type.kind == "b" else stored_type(FLOAT32 if type == FLOAT16 else type)


def _literal(constant: Constant) -> str:
    value, type = constant.value, constant.type
    if type.kind == "b":
        return "true" if value else "false"
    if type.kind == "f":
        if value and not 1e-37 < abs(value) < math.inf:
            (bits,) = struct.unpack("<Q", struct.pack("<d", value))
            return f"{value_type(type)}(bits_as<f64>({bits:#x}ull))"
        return repr(value) + ("" if type.size == 8 else "f")
    if type.size < 8:
        return f"{value_type(type)}({value})"
    if value == INT64.span[0]:
        return "lowest<i64>()"
    return f"{value}{'ull' if type.kind == 'u' else 'll'}"


def converted(text: str, source: Type, target: Type) -> str:
    if target == FLOAT16 != source:
        return f"round_to_half({text if source == FLOAT32 else converted(text, source, FLOAT64)})"
    if value_type(source) == value_type(target):
        return text
    if target.kind == "b":
        return f"({text} != 0)"
    if source.kind == "f" and target.integral:
        return f"to_integer<{value_type(target)}>({text})"
    return f"{value_type(target)}({text})"


def expression(node: Expression) -> str:
    match node:
        case Constant():
            return _literal(node)
        case Variable():
            return node.name
        case Index():
            return f"index.along[{node.axis}]"
        case Scalar():
            return f"scalar_s{node.position}" + ("" if node.axis is None else f"x{node.axis}")
    operands = list(map(expression, node.operands))
    if node.operation == "cast":
        return converted(operands[0], node.operands[0].type, node.type)
    text = _operation(node, operands)
    return f"round_to_half({text})" if node.type == FLOAT16 else text


def _operation(node: Apply, operands: list[str]) -> str:
    name = node.operation
    if name in _SPELLINGS:
        return _SPELLINGS[name].format(*operands)
    if symbol := _COMPARISONS.get(name) or (node.type.kind == "f" and _FLOAT_OPERATORS.get(name)):
        return f"({operands[0]} {symbol} {operands[1]})"
    return f"{name if name.startswith('math_') else f'np_{name}'}({', '.join(operands)})"


def _memory(memory: Memory) -> str:
    if memory.counting:
        return f"Counting<{memory.local}>{{}}"
    return (
        f"local_l{-memory.position}" if memory.local else f"{stem(memory.name)}_b{memory.position}"
    )


def indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Writer:
    def __init__(
        self, reducers: dict[int, str], sure: Set[int] = frozenset(), joint: Set[int] = frozenset()
    ) -> None:
        self._reducers = reducers
        self._sure = sure
        self._joint = joint

    def _unfailed(self, loop: For | Loop) -> str:
        """A loop that a group's threads go through together must end in all of them at once."""
        return "goes_on(group, trips)" if id(loop) in self._joint else "!fault"

    def function(self, block: Block) -> list[str]:
        """Variables are all declared first, so that a `goto` never passes a declaration."""
        variables = [f"{value_type(each.type)} {each.name}{{}};" for each in assigned(block)]
        return indented(variables) + self._block(block)

    def strip(self, steps: Steps, counters: tuple[Variable, ...] = ()) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, Together):
                inside = self.strip(step.steps, (*counters, step.loop.counter))
                lines += [f"i64 {step.loop.counter.name};", self._range(step.loop), *inside, "}"]
            else:
                head = "strip.each([&](auto index, i64 item, u32& fault, i64 lane) AB_LAMBDA {"
                lines += [head, *self._step(step, counters), "});"]
        return indented(lines)

    def _step(self, block: Block, counters: tuple[Variable, ...]) -> list[str]:
        """Between steps an item's variables wait in arrays. The compiler drops those never read."""
        inside = list(statements(block))
        accessed = [each.memory for each in inside if isinstance(each, Access)]
        buffers = dict.fromkeys(_memory(each) for each in accessed if not each.counting)
        states = dict.fromkeys(f"state_r{e.position}" for e in inside if isinstance(e, Combine))
        before = [
            "const bool live = !fault;",
            *(f"auto& {name} = own(all_{name}, lane);" for name in buffers),
            *(
                f"auto {e.name} = all_{e.name}[lane];"
                for e in mentioned(block)
                if e not in counters
            ),
            *(f"auto {name} = strip.get(all_{name}, lane, live);" for name in states),
        ]
        after = [
            *(f"all_{each.name}[lane] = {each.name};" for each in assigned(block)),
            *(f"if (live) strip.set(all_{name}, lane, {name});" for name in states),
        ]
        return indented(before) + self._block(block) + indented(after)

    def _block(self, block: Block) -> list[str]:
        return indented([line for statement in block for line in self._statement(statement)])

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Assign():
                return [f"{statement.target.name} = {expression(statement.value)};"]
            case Access():
                return [self._access(statement)]
            case Combine(position=position):
                reducer, state = self._reducers[position], f"state_r{position}"
                lifted = f"{reducer}::lift({', '.join(map(expression, statement.operands))})"
                return [f"if (!fault) {state} = {reducer}::fold({state}, {lifted});"]
            case Steer():
                return [f"if (!fault) steer({', '.join(map(expression, statement.operands))});"]
            case Barrier():
                return ["barrier();"]
            case If():
                lines = [f"if ({expression(statement.condition)}) {{", *self._block(statement.body)]
                if statement.otherwise:
                    lines += ["} else {", *self._block(statement.otherwise)]
                return [*lines, "}"]
            case For():
                return [self._range(statement), *self._block(statement.body), "}"]
            case Items(counter=Variable(name=k)):
                head = f"for ({k} = 0; {k} < group.active_count; ++{k}) {{"
                return [
                    head,
                    f"  u32& fault = group.fault({k});",
                    *self._block(statement.body),
                    "}",
                ]
            case Loop():
                return [
                    f"while ({self._unfailed(statement)}) {{",
                    *self._block(statement.body),
                    "}",
                ]
            case Jump():
                return [f"{statement.keyword};"]
            case Scope():
                return ["{", *self._block(statement.body), "}", f"end{statement.label}:;"]
            case Leave():
                return [f"goto end{statement.label};"]

    def _access(self, access: Access) -> str:
        memory = _memory(access.memory)
        arguments = ", ".join([memory, *map(expression, access.indices)])
        checked = access.site and access.site not in self._sure
        place = f"checked(fault, sites + {access.site}, " if checked else "at("
        place += f"{arguments})"
        old = access.target and access.target.name
        if access.value is None:
            return f"{old} = load({memory}, {place});"
        value = expression(access.value)
        if old:
            local = "true" if access.memory.local else "false"
            effect = f"{old} = {access.action}<{local}>({memory}.data + i64(place.offset), {value})"
        else:
            effect = f"store({memory}, place, {value})"
        return f"if (Place place = {place}; !fault || unseen({memory})) {effect};"

    def _range(self, loop: For) -> str:
        k, start, stop, step = map(expression, (loop.counter, loop.start, loop.stop, loop.step))
        test, onward = f"before({k}, {stop}, {step})", f"{k} = advance({k}, {stop}, {step})"
        short = False
        match loop.start, loop.stop, loop.step:
            case Constant(int(first)), Constant(int(last)), Constant(int(by)) if (
                last + by in INT64.span
            ):
                short, onward = not range(first, last, by)[_SHORT_LOOP:], f"{k} += {step}"
            case _, _, Constant(1 | -1):
                onward = f"{k} += {step}"
        if not short:
            test += f" && {self._unfailed(loop)}"
        return f"for ({k} = {start}; {test}; {onward}) {{"


def reducer(fold: Fold, name: str) -> tuple[str, list[str]]:
    """Its C++ type, and the lines that define that as `name` if it is a user's."""
    rule, type = fold.rule, value_type(fold.operand)
    if isinstance(rule, Operator):
        signature = f"{type} fold({type} {rule.left.name}, {type} {rule.right.name})"
        return name, [
            f"struct {name} : Plain<{type}> {{",
            f"  static AB_INLINE {type} identity() {{ return {expression(rule.identity)}; }}",
            f"  static AB_INLINE {signature} {{",
            "    constexpr u32 fault = 0;",
            *indented(_Writer({}).function(rule.body)),
            f"    return {expression(rule.result)};",
            "  }",
            "};",
        ]
    if type == "bool":
        return {"Sum": "Max", "Prod": "Min"}.get(rule, rule) + "<u8>", []
    return "CompensatedSum" if rule == "Sum" and fold.target == FLOAT64 else f"{rule}<{type}>", []


def result(fold: Fold, reducer: str, state: str) -> str:
    """The value that a reducer's last state leaves in its target."""
    source = INT64 if fold.locating else fold.operand
    value = f"{value_type(source)}({reducer}::result({state}))"
    return converted(value, source, fold.target)


def functions(body: Body, name: str, reducers: list[str]) -> list[str]:
    """`name`, and for an item its `variants`. They take buffers, scalars, then states."""
    tree = body.tree
    states = dict(zip([fold.position for fold in tree.folds], reducers, strict=True))
    parameters = [
        *(f"B{number}& {_memory(use.memory)}" for number, use in enumerate(body.uses)),
        *(f"{value_type(each.type)} {expression(each)}" for each in body.scalars),
        *(f"{type}::State& state_r{position}" for position, type in states.items()),
    ]
    classes = ", ".join(f"class B{number}" for number in range(len(body.uses)))
    template = [f"template <{classes}>"] if classes else []
    writer = _Writer(states, body.proof.sure, check_group(tree.body) if tree.group_size else set())

    def function(name: str, first: str, prologue: list[str], block: Block) -> list[str]:
        head = f"AB_INLINE void {name}({', '.join([first, 'u32 sites', *parameters])}) {{"
        return [*template, head, *indented(prologue), *writer.function(block), "}", ""]

    if tree.group_size:
        prologue = ["u32& fault = group.fault(0);", "u32 trips = 0;", *_local_memory(tree.body)]
        return function(name, f"Group<{tree.group_size}> group", prologue, tree.body)
    first = f"Index<{max(tree.rank, 1)}> index, i64 item, u32& fault"
    blocks = (tree.body, body.proof.unchecked, body.interior)
    named = dict(zip(variants(body, name).values(), blocks, strict=True))
    return [line for each, block in named.items() for line in function(each, first, [], block)]


def strip_function(body: Body, form: Lockstep, name: str, reducers: list[str]) -> list[str]:
    """`name`, which runs a form of the body for each item of a `Strip`."""
    states = dict(zip([fold.position for fold in body.tree.folds], reducers, strict=True))
    parameters = [
        *(f"B{number}& all_{_memory(use.memory)}" for number, use in enumerate(body.uses)),
        *(f"{value_type(each.type)} {expression(each)}" for each in body.scalars),
        *(f"L{position}& all_state_r{position}" for position in states),
    ]
    classes = ["S", *(f"B{n}" for n in range(len(body.uses))), *(f"L{n}" for n in states)]
    variables = [
        f"{value_type(each.type)} all_{each.name}[S::WIDTH]{{}};" for each in mentioned(form.block)
    ]
    return [
        f"template <{', '.join(f'class {each}' for each in classes)}>",
        f"AB_INLINE void {name}({', '.join(['S& strip, u32 sites', *parameters])}) {{",
        *indented(["const auto index = strip.first;", "constexpr u32 fault = 0;", *variables]),
        *_Writer(states, body.proof.sure).strip(form.steps),
        "}",
        "",
    ]


def variants(body: Body, name: str) -> dict[str, str]:
    """The function for each `Variant` in memory.hpp."""
    inside = f"{name}_inside" if body.edges else f"{name}_unchecked"
    return {"CHECKED": name, "UNCHECKED": f"{name}_unchecked", "INSIDE": inside}


def _local_memory(block: Block) -> list[str]:
    accessed = [each.memory for each in statements(block) if isinstance(each, Access)]
    lines = []
    arrays = {_memory(each): each for each in accessed if each.local and not each.counting}
    for name, memory in arrays.items():
        type = stored_type(memory.type)
        lines += [
            f"AB_SHARED {type} {name}_data[{memory.local}];",
            f"const View<{type}, 1, true> {name} = {{{name}_data, {{{memory.local}}}, {{1}}}};",
            f"clear({name}_data);",
        ]
    return [*lines, "barrier();"] if lines else []
