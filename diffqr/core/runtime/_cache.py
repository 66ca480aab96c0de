"""Compiled kernels on disk. An entry that is missing, stale or damaged is built again."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_dir() -> Path:
    """``DIFFQR_CACHE_DIR``, else ``diffqr`` in the XDG cache."""
    if chosen := os.environ.get("DIFFQR_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "diffqr"


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What is stored under `key`, else the result of `make`, which is stored if it can be."""
    path = cache_dir() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError), path.open("rb") as file:
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(key, content) and _is_private(os.fstat(file.fileno())):
            return content
    content = make()
    with contextlib.suppress(OSError):  # a read-only or full disk costs time only
        _write_atomically(path, _checksum(key, content) + content)
    return content


def _is_private(status: os.stat_result) -> bool:
    """Whether no other user can have written a file. An entry is code that will run."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _write_atomically(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
