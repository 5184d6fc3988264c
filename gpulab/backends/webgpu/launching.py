"""The quick way from a launch's words to the encoding that was made for such a launch before."""

from collections.abc import Iterator
from numbers import Number
from typing import Any

from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.connection import Connection
from gpulab.backends.webgpu.encoding import Encoding
from gpulab.backends.webgpu.memory import OFFSET_BITS, allocation_of
from gpulab.backends.webgpu.submissions import Submission, submission_of
from gpulab.errors import CompileError
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Executable
from gpulab.runtime.tile_call import TileCall

_MAX_ENCODINGS = 256  # that are kept for one variant
_OFFSET_MASK = 2**OFFSET_BITS - 1


def submission_for(call: TileCall, capabilities: Capabilities) -> Submission:
    """For a call on WebGPU arrays, or on their layouts."""
    return submission_of(call, capabilities, lambda array: array.address >> OFFSET_BITS)


class ShaderCode(Executable):
    """The shader also depends on which arrays share a buffer, so a variant may have several."""

    def __init__(self, call: TileCall, connection: Connection, capabilities: Capabilities) -> None:
        self._connection, self._capabilities = connection, capabilities
        kinds = list(_kinds(call))
        self._addresses = [place for place, kind in enumerate(kinds) if kind is Array]
        self._scalars = [place for place, kind in enumerate(kinds) if kind is Number]
        self._takes_lists = any(isinstance(word, tuple) for word in call.words)
        self._encodings: dict[tuple, Encoding] = {}
        self._encoding_for(call)

    def launch(self, call: TileCall, stream: Any, options: Any) -> None:
        encoding, order, scalars = self._encoding_for(call)
        encoding.submit([*map(allocation_of, order)], scalars)

    def _encoding_for(self, call: TileCall) -> tuple[Encoding, dict[int, int], list[float]]:
        """The call's encoding, the order of its buffers, and its scalars.

        The cache's key numbers the buffers in order of use and leaves the scalars out, so that a
        launch with new arrays or numbers finds the same encoding.
        """
        words = [*(_flat(call.words) if self._takes_lists else call.words)]
        order: dict[int, int] = {}
        for place in self._addresses:
            number = order.setdefault(words[place] >> OFFSET_BITS, len(order))
            words[place] = number, words[place] & _OFFSET_MASK
        scalars = [words.pop(place) for place in reversed(self._scalars)][::-1]
        if (encoding := self._encodings.get(key := (call.grid, *words))) is None:
            submission = submission_for(call, self._capabilities)
            try:
                encoding = Encoding(self._connection, submission, order, call.effects().written)
            except CompileError as error:
                raise CompileError(error.message, call.code().origin) from None
            if len(self._encodings) >= _MAX_ENCODINGS:
                self._encodings.clear()
            self._encodings[key] = encoding
        return encoding, order, scalars


def _flat(words: tuple) -> Iterator[Any]:
    for word in words:
        yield from (n for row in word for n in row) if isinstance(word, tuple) else [word]


def _kinds(call: TileCall) -> Iterator[type]:
    """Of each of the flat words: `Array` for an address, `int` for a length or a stride, or `Number`."""
    for argument in call.binding.arguments:
        if isinstance(argument, int | float):
            yield Number
        else:
            for array in [argument] if isinstance(argument, Array) else argument:
                yield from [Array, *[int] * 2 * len(array.shape)]
