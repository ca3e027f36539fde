"""The errors that callers tell apart. Bad arguments raise the built-in types."""


class DeviceError(RuntimeError):
    """The device is unusable: it cannot be opened, or it has faulted."""


class OutOfMemory(MemoryError):
    """An allocation failed. Only the work that needed it fails."""


class Busy(RuntimeError):
    """A plan already has as many callers waiting as it allows."""


class KernelError(Exception):
    """A kernel cannot be translated, compiled or launched as written."""


class KernelWarning(RuntimeWarning):
    """A kernel works, but is used in a way that is very slow."""


def install_hint(extra: str) -> str:
    return f'install the "{extra}" extra, with `pip install ".[{extra}]"` in a clone of Anabranch'
