"""What to write in place of the Python that is outside the kernel language."""

from __future__ import annotations

import ast

from runtime.language.frontend.values import Static, Value, describe
from runtime.language.types import Refusal

_LOOP = "write a for loop that fills an array or adds to a total"
_AT_MODULE = "move it out of the kernel, to the top of the module"
_SYNTAX: dict[tuple[type[ast.AST], ...], tuple[str, str]] = {
    (ast.ListComp, ast.SetComp, ast.DictComp): ("a comprehension", _LOOP),
    (ast.GeneratorExp,): ("a generator expression", _LOOP),
    (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef): ("an inner function", _AT_MODULE),
    (ast.ClassDef,): ("a class", f"use a NamedTuple, and {_AT_MODULE}"),
    (ast.Import, ast.ImportFrom): ("an import", _AT_MODULE),
    (ast.Dict,): ("a dict", "use a NamedTuple, or an array indexed by the key"),
    (ast.Set,): ("a set", "use a tuple"),
    (ast.Raise,): ("raise", 'write assert condition, "message"'),
    (ast.Try, ast.TryStar): ("try", "test with an if first; the await raises a kernel's errors"),
    (ast.With,): ("with", "remove it: arithmetic in a kernel gives no warnings"),
    (ast.Global, ast.Nonlocal): ("assigning to an outside name", "store to a buffer argument"),
    (ast.Match,): ("match", "write if and elif"),
    (ast.NamedExpr,): (":=", "assign on a line of its own"),
    (ast.Delete,): ("del", "remove it: a kernel has nothing to free"),
    (ast.Yield, ast.YieldFrom): ("yield", "return a tuple, or store to a buffer"),
    (ast.JoinedStr,): ("a string", "store numbers to a buffer, and format them afterwards"),
    (ast.Attribute,): ("assigning to an attribute", "store to an element, or make a new tuple"),
    (ast.Starred,): ("a starred target", "take a slice, as in first, rest = t[0], t[1:]"),
    (ast.Is, ast.IsNot): ("`is` of anything but None", "compare with =="),
    (ast.Slice,): ("this slice", "index with one integer an axis"),
}
_IN_A_FOR = "use it only as `for ... in {name}(...)`"
_CALLS = {
    "print": "store the value to a buffer, or call the kernel directly to debug it",
    "isinstance": "test `is None`, `.ndim` or `.dtype`, or write a second kernel",
    **dict.fromkeys(("range", "enumerate", "zip", "reversed"), _IN_A_FOR),
    **dict.fromkeys(("product", "ndindex", "ndenumerate"), "write nested loops over ranges"),
    **dict.fromkeys(("map", "filter", "reduce", "arange", "linspace", "cumsum"), _LOOP),
    **dict.fromkeys(("list", "concatenate", "stack"), "write np.array([a, b, c])"),
    "partial": "pass the function, and its other arguments beside it",
}
_MODULES = {
    "random": "use uniform(seed, index) or normal(seed, index), from runtime",
    "linalg": "write out the formula in a helper function",
}
_ATTRIBUTES = {
    **dict.fromkeys(
        ("append", "extend", "insert", "pop", "remove"),
        "a list's length is fixed, so make it [0] * n and keep a count",
    ),
    **dict.fromkeys(("real", "imag"), "take it from an element, as in z[i].real"),
    **dict.fromkeys(("reshape", "ravel"), "use .flatten(), or compute the flat index"),
}


def unsupported(node: ast.AST) -> Refusal:
    what, fix = next(
        (found for kinds, found in _SYNTAX.items() if isinstance(node, kinds)),
        (f"Python's {type(node).__name__}", "write it with assignments, if, for and while"),
    )
    return Refusal(f"{what} is not part of the kernel language: {fix}")


def cannot_call(callee: Value) -> Refusal:
    name, thing = describe(callee), callee.value if isinstance(callee, Static) else None
    owner = getattr(thing, "__self__", None)
    module = f"{getattr(thing, '__module__', '')}.{type(owner).__module__}".split(".")
    fix = next((fix for part, fix in _MODULES.items() if part in module), None)
    fix = fix or _CALLS.get(name) or _CALLS.get(type(thing).__name__)
    fix = fix or "write it as a plain function of numbers and arrays, which a kernel can call"
    return Refusal(f"a kernel cannot call {name}: {fix.format(name=name)}")


def no_attribute(owner: Value, name: str) -> Refusal:
    fix = _ATTRIBUTES.get(name, "check its spelling, or compute it in a helper function")
    return Refusal(f"in a kernel, {describe(owner)} has no attribute {name!r}: {fix}")
