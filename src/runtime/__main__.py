"""`python -m runtime`: the devices and compilers found, and how to get those that are not."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import anyio

from runtime import DeviceError, DeviceInfo, KernelError, Runner
from runtime.backends import VENDORS, backend
from runtime.backends.host import device as host
from runtime.backends.host.compiler import HostCompiler


def _describe(device: DeviceInfo) -> str:
    return f"{device.id}: {device.name} ({device.architecture}, {device.processors} processors)"


def _attempt(title: str, find: Callable[[], list[str]]) -> list[str]:
    """What was found, or the reason why nothing was, which names the fix."""
    try:
        return [f"  {title:<9} {line}" for line in find()]
    except (DeviceError, KernelError) as error:
        return [f"  {title:<9} unavailable: {error}"]


def _vendor(vendor: ModuleType) -> Iterator[str]:
    architectures: set[str] = set()

    def devices() -> list[str]:
        found = vendor.devices()
        architectures.update(device.architecture for device in found)
        return [_describe(device) for device in found]

    def compiler(architecture: str) -> list[str]:
        return [f"{vendor.compiler(architecture).identity.splitlines()[0]}, for {architecture}"]

    yield from _attempt("device", devices)
    for architecture in sorted(architectures) or [vendor.COMMON_ARCHITECTURE]:
        yield from _attempt("compiler", partial(compiler, architecture))


def _host_compiler() -> list[str]:
    compiler = HostCompiler()
    compiler.compile("")
    return [compiler.name]


async def main() -> int:
    """The exit status says whether `Runner()` opens."""
    for policy in VENDORS:
        print(policy, *_vendor(backend(policy)), sep="\n")
    print("thread, sequential", *_attempt("device", lambda: [_describe(host.describe())]), sep="\n")
    print(*_attempt("compiler", _host_compiler))
    try:
        async with Runner() as runner:
            print(f"\nRunner() uses {runner.policy}: {runner.device.name}")
    except DeviceError as error:
        print(f"\nRunner() fails: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(anyio.run(main))
