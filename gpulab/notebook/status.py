"""Tells the extension's status bar item about this process's device."""

import threading
from typing import Any

import comm

from gpulab.backends.cuda import gpus
from gpulab.errors import Error
from gpulab.runtime import devices

_SECONDS_BETWEEN_LOOKS = 2.0
_stop = threading.Event()


def status() -> dict[str, str]:
    try:
        if reason := devices.why_cpu():
            return {"text": "gpulab: CPU", "detail": f"No GPU: {reason}."}
        gpu = gpus.gpu(0)
    except Error as error:
        return {"text": "gpulab: no device", "detail": error.message}
    text = f"gpulab: {gpu.name}"
    if used := gpus.usage(gpu.index):
        text += f" · {used.bytes_used / 2**30:.1f} of {used.bytes_total / 2**30:.0f} GiB · {used.load:.0%} load"
    return {
        "text": text,
        "detail": f"{gpu.arch}, {gpu.sms} SMs. Memory and load count every process.",
    }


def connect() -> None:
    """The page calls this. A thread sends the changes, so they come while a cell runs."""
    global _stop
    _stop.set()  # the last page has been reloaded
    _stop = threading.Event()
    channel = comm.create_comm(target_name="gpulab.status")
    channel.send(first := status())
    if not devices.why_no_gpu():
        threading.Thread(target=_follow, args=(channel, first, _stop), daemon=True).start()


def _follow(channel: Any, last: dict[str, str], stop: threading.Event) -> None:
    while not stop.wait(_SECONDS_BETWEEN_LOOKS):
        if (now := status()) != last:
            channel.send(last := now)
