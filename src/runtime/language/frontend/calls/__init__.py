"""Translates calls of the functions and methods that are built in.

`numbers` has those of Python, `math` and NumPy that work on one number at a time, `arrays` those
that make or reduce arrays, and `parallel` atomics, reducers and work groups. A handler takes the
translator and then the call's arguments, under the names that Python's function has for them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np

from runtime.language.frontend.calls import arrays, numbers, parallel
from runtime.language.frontend.source import signature
from runtime.language.frontend.values import (
    Method,
    ReducerArgument,
    Static,
    Value,
    WorkGroup,
    is_array,
    is_list,
)
from runtime.language.tree import Expression
from runtime.language.types import Refusal

_HANDLERS = numbers.HANDLERS | arrays.HANDLERS | parallel.HANDLERS


def handler(function: object) -> Callable[..., Value] | None:
    """None for a function that is not built in."""
    if isinstance(function, type) and issubclass(function, np.generic):
        return numbers.cast_handler(numbers.dtype_of(Static(function)))
    return _HANDLERS.get(function) if isinstance(function, Hashable) else None


def method(owner: Value, name: str) -> Method | None:
    table: dict[str, Callable[..., Value]] = {}
    if isinstance(owner, WorkGroup):
        table = parallel.GROUP_METHODS
    elif isinstance(owner, ReducerArgument):
        table = parallel.REDUCER_METHODS
    elif is_array(owner):
        table = arrays.LIST_METHODS if is_list(owner) else arrays.METHODS | numbers.METHODS
    elif isinstance(owner, Expression):
        table = numbers.METHODS
    return Method(owner, name, table[name]) if name in table else None


handler_signature = lru_cache(maxsize=256)(signature)


def arguments_for(
    parameters: inspect.Signature, name: str, /, *values: object, **keywords: object
) -> inspect.BoundArguments:
    try:
        return parameters.bind(*values, **keywords)
    except TypeError as error:
        fix = "; a kernel takes only the plain form of this call" * ("unexpected" in str(error))
        raise Refusal(f"in this call of {name}: {error}{fix}") from None
