"""One open wgpu device: its queue, its lock, and its errors in our words."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpulab import forking
from gpulab.backends.webgpu.adapters import LIMITS, Adapter, wgpu
from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.errors import DeviceError
from gpulab.runtime.worker import Fault

TIMESTAMPS = "timestamp-query"


class DeviceLost(DeviceError, Fault):
    """The adapter does no more work for this process. A worker that reports it is replaced."""


class Connection:
    """All work goes to one queue, and runs in the order in which it was submitted.

    Use `device` only inside `with connection:`, which admits one thread at a time.
    """

    def __init__(self, adapter: Adapter, capabilities: Capabilities, name: str) -> None:
        self.name = name
        self.submissions = self.passes = 0  # so far
        # While a job is timed, this gives the timestamp writes for each of its passes.
        self.stamps: Iterator[dict[str, Any]] | None = None
        self._lock, self._pid, self._errors = forking.Lock(), os.getpid(), wgpu().GPUError
        self._abandoned: list[Any] = []
        features = capabilities.features | ({TIMESTAMPS} & adapter.handle.features)
        limits = {key: getattr(capabilities, n) for n, keys in LIMITS.items() for key in keys}
        try:
            with forking.unforked():
                self.device = adapter.handle.request_device_sync(
                    required_features=sorted(features), required_limits=limits
                )
        except (RuntimeError, self._errors) as error:
            raise DeviceError(f"The {name} can't be opened: {brief(error)}") from None

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def __enter__(self) -> Any:
        if self.inherited:
            raise DeviceError(
                "WebGPU was in use before this process was forked, and the driver's threads don't "
                'survive that. Start processes with multiprocessing.get_context("spawn").'
            )
        self._lock.__enter__()
        return self.device

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._lock.__exit__()
        if isinstance(error, self._errors):
            raise self.explained(error) from None

    def explained(self, error: BaseException) -> DeviceError:
        if is_loss(error):
            return DeviceLost(
                f"The {self.name} has been lost, as when a kernel runs for too long or the driver "
                "resets, and its arrays with it. Restart Python. gl.check finds a hang on the CPU."
            )
        if _is_shortage(error):
            return DeviceError(f"The {self.name} is out of memory.")
        return DeviceError(f"The {self.name} has refused the work: {brief(error)}")

    def buffer(self, size: int, usage: str) -> Any:
        """A new buffer of zeros. If memory is short, it frees dropped arrays and tries again."""
        with self as device:
            for is_last_try in (False, True):
                try:
                    return device.create_buffer(size=size, usage=usage)
                except self._errors as error:
                    if not _is_shortage(error):
                        raise
                if not is_last_try:  # a dropped array is freed only once its work is done
                    gc.collect()
                    self.wait()
        raise DeviceError(f"The {self.name} is out of memory: it has no room for {size:,} B more.")

    @contextmanager
    def commands(self) -> Iterator[Any]:
        """An encoder, whose commands are submitted at the end of the block."""
        with self as device:
            encoder = device.create_command_encoder()
            yield encoder
            # A lost device is an error in `finish`. In `submit`, wgpu would abort the process.
            device.queue.submit([encoder.finish()])
            self.submissions += 1

    def begin_pass(self, encoder: Any) -> Any:
        self.passes += 1
        return encoder.begin_compute_pass(timestamp_writes=self.stamps and next(self.stamps))

    def mark(self, encoder: Any) -> None:
        """Only a pass has timestamps, so copies that are timed must lie between two."""
        if self.stamps:
            self.begin_pass(encoder).end()

    def wait(self) -> None:
        with self as device:
            with self.commands():  # this reports a loss, and sends off any writes
                pass
            self._finish(device.queue.on_submitted_work_done_async())

    def read(self, buffer: Any, start: int, into: Any) -> None:
        """Fills those bytes. Their count and `start` are multiples of 4."""
        with self:
            staging = self.buffer(len(into), "COPY_DST|MAP_READ")
            with self.commands() as encoder:
                encoder.copy_buffer_to_buffer(buffer, start, staging, 0, len(into))
            self._finish(staging.map_async("READ"))
            into[:] = staging.read_mapped(copy=False)
            staging.unmap()

    def _finish(self, promise: Any) -> None:
        try:
            promise.sync_wait()
        except RuntimeError as error:
            with self.commands():  # if a loss is the cause, this says so
                pass
            raise self.explained(error) from None
        except BaseException:  # as for an interrupt
            self._abandoned.append(promise)  # it holds a callback that the driver has yet to call
            raise


def is_loss(error: BaseException) -> bool:
    return "device is lost" in str(error).lower()


def _is_shortage(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "not enough memory" in str(error).lower()


def brief(error: BaseException) -> str:
    """wgpu's message, on one line."""
    return " ".join(str(error).rpartition("Caused by:")[2].split())
