"""A cache on disk. It may be dropped at any time, and a failure to use it is never an error.

An entry is plain data, and is never unpickled. The exception is Numba's code, which is `private`:
it has a folder of its own, and is used only if nobody else could have written it.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_VERSION = "v1"
_MAX_BYTES = 2**30


def folder() -> Path:
    root = os.environ.get("GPULAB_CACHE_DIR") or platformdirs.user_cache_dir("gpulab")
    return Path(root, _VERSION)


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def stamp(file: str | Path) -> tuple[str, int, int]:
    """A file's path, size and time, which in a key tell one version of it from another."""
    status = os.stat(file)
    return str(file), status.st_size, status.st_mtime_ns


def load(key: str, *, private: bool = False) -> bytes | None:
    path = _path(key, private)
    try:
        with path.open("rb") as file:
            if private and not (_ours(path.parent.stat()) and _ours(os.fstat(file.fileno()))):
                return None
            stored = file.read()
    except OSError:
        return None
    digest, data = stored[:32], stored[32:]
    return data if _digest(key, data) == digest else None


def store(key: str, data: bytes, *, private: bool = False) -> None:
    path = _path(key, private)
    with suppress(OSError):
        path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
        if private and not _ours(path.parent.stat()):
            return
        handle, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(key, data) + data)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if key.startswith("0"):  # one store in sixteen
            _trim()


def _path(key: str, private: bool) -> Path:
    return folder() / "numba" / f"{key}.nbc" if private else folder() / key


def _digest(key: str, data: bytes) -> bytes:
    """With the key in it, one entry can't pass for another."""
    return hashlib.sha256(key.encode() + data).digest()


def _ours(status: os.stat_result) -> bool:
    """Whether this user owns the file or folder, and nobody else may write it."""
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _trim() -> None:
    entries = [(path.stat(), path) for path in folder().rglob("*") if path.is_file()]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MAX_BYTES:
            path.unlink(missing_ok=True)
