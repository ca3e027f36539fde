"""Back ends: the contract (`interface`), `gpu` and `host` that fulfil it, and the compile `cache`.

`matrices` describes a product for the contract's `Blas`, and `torch_pool` holds PyTorch's memory
for its captures.
Drivers are called nowhere else. This folder imports only `concurrency`, `errors` and `limits`.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Literal, TypeAlias, get_args

from runtime.backends.interface import Device, DeviceInfo
from runtime.errors import DeviceError

VENDORS = ("cuda", "hip")
Policy: TypeAlias = Literal["gpu", "cuda", "hip", "thread", "sequential"]
"""Where a runner runs."""
POLICIES: tuple[str, ...] = get_args(Policy)


def backend(name: str) -> ModuleType:
    """Imported on demand, so that importing the package touches no driver."""
    module = f"gpu.{name}" if name in VENDORS else "host.device"
    return importlib.import_module(f"{__name__}.{module}")


def open_device(policy: str | None, index: int) -> Device:
    """It blocks. With no policy, a GPU that is present but broken is an error, not a fallback."""
    if policy in (None, "gpu"):
        found = next((name for name in VENDORS if backend(name).present()), None)
        if policy and not found:
            raise DeviceError("no NVIDIA or AMD GPU was found; Runner() falls back to the host")
        policy = found or "thread"
    if policy in VENDORS:
        try:
            device: Device = backend(policy).open_device(index)
        except DeviceError as error:
            raise DeviceError(f'{error}. Runner("thread") runs on the host instead') from error
    elif index != 0:
        raise ValueError(f"there is no device {index}: the host is one device, number 0")
    else:
        device = backend("host").HostDevice(policy)
    return device


def devices() -> list[DeviceInfo]:
    """Every GPU, then the host. The first call starts the drivers, which takes a moment."""
    vendors = [module for module in map(backend, VENDORS) if module.present()]
    return [*(info for module in vendors for info in module.devices()), backend("host").describe()]
