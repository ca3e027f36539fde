"""To add a case, put an `async def name(bench)` marked `@case` in any file of this folder."""

import pkgutil
from importlib import import_module

_CASES = {}


def case(function):
    _CASES[function.__name__] = function
    return function


def find():
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return dict(_CASES)
