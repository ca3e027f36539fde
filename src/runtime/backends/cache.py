"""Compiled code on disk, shared by every process of one user."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from runtime.backends.interface import Compiler

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compiled(compiler: Compiler, source: str) -> bytes:
    """The binary for `source`, compiled unless an intact copy is on disk. It blocks."""
    if not source:  # a function that the device has already
        return b""
    identity = compiler.identity
    key = hashlib.sha256(f"{len(identity)}:{identity}{source}".encode()).digest()
    directory = _directory()
    if directory is None:
        return compiler.compile(source)
    path = directory / key.hex()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(key, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    binary = compiler.compile(source)
    try:
        _write_atomically(path, _checksum(key, binary) + binary)
    except OSError as error:
        _log.info("a compiled kernel was not cached: %s", error)
    return binary


def _checksum(key: bytes, binary: bytes) -> bytes:
    return hashlib.sha256(key + binary).digest()


def _directory() -> Path | None:
    """The cache directory, or None if other users could write to it and so inject code."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        directory = (base if base.is_absolute() else Path.home() / ".cache") / "anabranch"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError) as error:
        _log.info("kernels are not cached: %s", error)
        return None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        _log.warning("kernels are not cached, because other users can write to %s", directory)
        return None
    return directory


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
