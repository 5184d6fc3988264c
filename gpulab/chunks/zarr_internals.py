"""Every use of Zarr's internals. tests/test_store_internals.py holds each to its meaning."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from zarr.core import sync

T = TypeVar("T")


def awaited(work: Coroutine[Any, Any, T]) -> T:
    """Runs it on Zarr's own event loop, to which a remote store's connections are bound."""
    return sync.sync(work)
