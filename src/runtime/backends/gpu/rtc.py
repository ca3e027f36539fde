"""What the vendors' run-time compilers share. They need no GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from runtime.backends.gpu.driver import Call, describe, expect
from runtime.errors import KernelError

SOURCE_NAME = "kernel"


def prelude(policy: str) -> str:
    """The vendor's header, which precedes every source and restarts its line numbers at 1."""
    header = files("runtime.backends.gpu").joinpath(f"{policy}.hpp").read_text("utf-8")
    return f'{header}\n#line 1 "{SOURCE_NAME}"\n'


class RuntimeCompiler(ABC):
    create: Call
    build: Call
    log: tuple[Call, Call]
    """The call that gives a program's log's size, and the one that gives its bytes."""
    binary: tuple[Call, Call]

    def __init__(self, policy: str, version: str, options: Sequence[str]) -> None:
        self._prelude = prelude(policy)
        self._options = [option.encode() for option in options]
        self.identity = "\n".join([version, *options, self._prelude])

    @abstractmethod
    def destroy(self, program: Any) -> None: ...

    def compile(self, source: str) -> bytes:
        text = (self._prelude + source).encode()
        program = expect("starting a compile", self.create(text, SOURCE_NAME.encode(), 0, [], []))
        try:
            (status,) = self.build(program, len(self._options), self._options)
            if status:
                log = _read(program, *self.log).rstrip(b"\0").decode(errors="replace").strip()
                raise KernelError(f"the kernel does not compile ({describe(status)}):\n{log}")
            return _read(program, *self.binary)
        finally:
            self.destroy(program)


def _read(program: Any, measure: Call, fetch: Call) -> bytes:
    doing = "reading the compiler's output"
    size = expect(doing, measure(program))
    # One byte more, for a terminator that the size may not count.
    output = bytearray(size + 1)
    if size:
        expect(doing, fetch(program, output))
    return bytes(output[:size])
