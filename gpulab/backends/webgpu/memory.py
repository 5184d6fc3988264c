"""Buffers, each with a range of made-up addresses, and copies of their bytes."""

import sys
from itertools import count
from weakref import WeakValueDictionary

import numpy as np

from gpulab import forking
from gpulab.backends.webgpu.connection import Connection
from gpulab.errors import DeviceError, LaunchError

STORAGE = "STORAGE|COPY_SRC|COPY_DST"
WORD = 4  # a copy starts and ends at a multiple of this many bytes
# An address is the number of a range, and then this many bits of offset. The ranges lie between
# 2**62 and 2**63, above any address of the host's or of CUDA's.
OFFSET_BITS = 40
_RANGES = 2 ** (62 - OFFSET_BITS)
_STAGED_BYTES = 2**26  # the most that passes to or from the host at once

_live: WeakValueDictionary[int, "Allocation"] = WeakValueDictionary()
_serials, _numbering = count(), forking.Lock()


class Allocation:
    """A buffer of zeros. Its `address` may one day be another's, but never its `serial`."""

    buffer = None

    def __init__(self, connection: Connection, size: int) -> None:
        most = min(connection.device.limits["max-buffer-size"], 2**OFFSET_BITS - 1) // 16 * 16
        if size > most:
            raise DeviceError(
                f"The array takes {size:,} B, and a buffer of the {connection.name} holds at most "
                f"{most:,} B. Split the array."
            )
        self.connection = connection
        self.buffer = connection.buffer(max(size + -size % 16, 16), STORAGE)
        with _numbering:
            self.serial = next(n for n in _serials if _RANGES + n % _RANGES not in _live)
            _live[number := _RANGES + self.serial % _RANGES] = self
        self.address = number << OFFSET_BITS

    def __del__(self) -> None:
        # A cached bind group would keep the memory. Work that was submitted still gets to use it.
        if self.buffer and sys and not sys.is_finalizing() and not self.connection.inherited:
            self.buffer.destroy()

    def read(self, start: int, size: int) -> np.ndarray:
        """Those bytes, once all earlier work is done."""
        first, end = whole_words(start, size)
        data = np.empty(end - first, np.uint8)
        with self.connection:
            for at in range(0, len(data), _STAGED_BYTES):
                self.connection.read(self.buffer, first + at, data[at : at + _STAGED_BYTES])
        return data[start - first :][:size]

    def write(self, start: int, data: np.ndarray) -> None:
        """The other bytes of the first and the last word keep their values."""
        head, body = _inner_words(start, len(data))
        with self.connection as device:
            self._patch(start, data[:head])
            self._patch(start + head + body, data[head + body :])
            for at in range(head, head + body, _STAGED_BYTES):
                if at > head:  # or the whole array would be staged at once
                    self.connection.wait()
                with self.connection.commands():
                    part = data[at : min(at + _STAGED_BYTES, head + body)]
                    device.queue.write_buffer(self.buffer, start + at, part)

    def _patch(self, start: int, data: np.ndarray) -> None:
        if len(data):
            first, end = whole_words(start, len(data))
            words = self.read(first, end - first)
            words[start - first :][: len(data)] = data
            self.write(first, words)

    def copy(self, start: int, source: "Allocation", source_start: int, size: int) -> None:
        """What WebGPU can't copy goes through the host: parts of words, and within one buffer."""
        head, body = _inner_words(start, size)
        if source is self or (start - source_start) % WORD:
            head, body = size, 0
        with (connection := self.connection):
            if body:
                with connection.commands() as encoder:
                    connection.mark(encoder)
                    encoder.copy_buffer_to_buffer(
                        source.buffer, source_start + head, self.buffer, start + head, body
                    )
                    connection.mark(encoder)
            for at, length in ((0, head), (head + body, size - head - body)):
                if length:
                    self.write(start + at, source.read(source_start + at, length))


def allocation_of(number: int) -> Allocation:
    """That of the addresses whose high bits are `number`."""
    if (found := _live.get(number)) is None:
        raise LaunchError("The call has only the layout of its WebGPU arrays, and not their data.")
    return found


def whole_words(start: int, size: int) -> tuple[int, int]:
    """The start and the end of the words that hold those bytes."""
    end = start + size
    return start - start % WORD, end + -end % WORD


def _inner_words(start: int, size: int) -> tuple[int, int]:
    """How many of those bytes come before the first whole word, and how many are in whole words."""
    head = min(-start % WORD, size)
    return head, (size - head) // WORD * WORD
