"""Finds a Python function's syntax tree, and checks that it is the one that Python compiled."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dis
import inspect
import linecache
import sys
import tokenize
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from runtime.errors import KernelError

_Node: TypeAlias = ast.FunctionDef | ast.Lambda
_INCIDENTAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class Source:
    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self.name = function.__name__
        self.file = code.co_filename
        self.text = _text(function)
        self.node = _find(function, self.text)
        body = self.node.body
        self.body = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
        self.locals = {*code.co_varnames, *code.co_cellvars}
        nodes = [node for statement in self.body for node in ast.walk(statement)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        self.assignments = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
        self.returns = sum(isinstance(node, ast.Return) for node in nodes)

    def quote(self, line: int) -> str:
        text = self.text.split("\n")[line - 1].strip()
        return f'  File "{self.file}", line {line}, in {self.name}\n    {text[:200]}'


def signature(function: Callable[..., object]) -> inspect.Signature:
    """Without annotations. Python 3.14 would evaluate them, and they may use undefined names."""
    if not isinstance(function, FunctionType):
        return inspect.signature(function)
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


def _text(function: FunctionType) -> str:
    file = function.__code__.co_filename
    # The file itself comes first, because linecache can miss an edit.
    with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as stream:
        return stream.read()
    if lines := linecache.getlines(file, function.__globals__):
        return "".join(lines)
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    return ""


class _File(NamedTuple):
    """A file's functions, parsed and compiled, by their first line."""

    nodes: dict[int, list[_Node]]
    codes: dict[int, list[CodeType]]


@lru_cache(maxsize=16)
def _parse(text: str, rewriter: Any, config: object) -> _File:
    """`rewriter` is the module with which pytest has changed the file's asserts, if it has."""
    file = _File(defaultdict(list), defaultdict(list))
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it read the file
        module = run = ast.parse(text)
        if rewriter:
            rewriter.rewrite_asserts(run := ast.parse(text), text.encode(), None, config)
        compiled = compile(run, "", "exec", flags, dont_inherit=True)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            file.nodes[first.lineno].append(node)
    for code in _nested(compiled):
        file.codes[code.co_firstlineno].append(code)
    return file


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _fingerprint(code: CodeType) -> object:
    """Its bytecode, without the details that differ between a module and a notebook's cell."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in _INCIDENTAL]
    offsets = [each.offset for each in steps]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        if isinstance(step.argval, CodeType | frozenset):
            return None  # nested functions and sets, which kernels cannot use anyway
        return repr(step.argval)

    names = [each.opname.replace("LOAD_METHOD", "LOAD_ATTR") for each in steps]
    return code.co_name, code.co_varnames, names, list(map(argument, steps))


def _encloses(node: _Node, code: CodeType) -> bool:
    body = node.body
    if isinstance(body, list):
        return code.co_name != "<lambda>"
    span = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset)
    return code.co_name == "<lambda>" and span in code.co_positions()


def _find(function: FunctionType, text: str) -> _Node:
    code, names = function.__code__, function.__globals__
    line, place = code.co_firstlineno, f"{code.co_name} ({code.co_filename})"
    if not text:
        raise KernelError(
            f"the source of {place} cannot be read: define it in a file or a notebook"
        )
    try:
        rewriter = names.get("@pytest_ar")
        file = _parse(text, rewriter, rewriter and getattr(names.get("__loader__"), "config", None))
    except (SyntaxError, ValueError):
        file = _File({}, {})
    nodes = file.nodes.get(line, [])
    if len(nodes) > 1:
        nodes = [node for node in nodes if _encloses(node, code)]
    if len(nodes) != 1 or _fingerprint(code) not in map(_fingerprint, file.codes[line]):
        raise KernelError(
            f"{place} is not a plain function, or its file has changed since Python read it"
        )
    return nodes[0]
