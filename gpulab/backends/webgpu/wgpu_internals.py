"""Every use of wgpu's private names. tests/test_webgpu_device.py holds each to its meaning."""

from importlib import import_module
from typing import Any


def timestamp_period_ns(queue: Any) -> float:
    """A timestamp counts the adapter's own ticks. Only wgpu's C library tells how long one is."""
    native = import_module("wgpu.backends.wgpu_native")
    return native.lib.wgpuQueueGetTimestampPeriod(queue._internal)
