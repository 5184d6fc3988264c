"""A cache on disk. It may be dropped at any time, and a failure to use it is never an error."""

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


def load(key: str) -> bytes | None:
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, data = stored[:32], stored[32:]
    return data if hashlib.sha256(data).digest() == digest else None


def store(key: str, data: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(file.name, folder() / key)
        if key.startswith("0"):  # one store in sixteen
            _trim()


def _trim() -> None:
    entries = sorted(os.scandir(folder()), key=lambda entry: entry.stat().st_mtime, reverse=True)
    total = 0
    for entry in entries:
        total += entry.stat().st_size
        if total > _MAX_BYTES:
            os.unlink(entry)
