"""Launches a call on the stream that the rule in streams.py chooses."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpulab.backends.cuda import contexts, lifetimes, streams
from gpulab.backends.cuda.functions import Node, OtherContext
from gpulab.runtime.backend import Executable


class GpuCode(Executable):
    """An executable for calls whose arrays are from the same libraries as `owners`.

    It keeps no reference to those arrays.
    """

    # Takes a call, a stream and `early`. Its caller sees to the context, to order and to lifetimes.
    queue: Callable[..., None]
    may_start_early = False

    def __init__(self, owners: Sequence[Any], device: int) -> None:
        self.device, self._current = device, streams.Order(owners, device).only_stream()

    @abstractmethod
    def nodes(self, call: Any) -> list[Node]:
        """The same work for a graph. What CuPy does here must be done before the graph runs."""

    def launch(self, call: Any, stream: Any, options: Mapping[str, Any] | None) -> None:
        early = options and self.may_start_early and options["programmatic_dependent_launch"]
        if self._current is not None:  # there is no other stream to order
            current = self._current()
            handle = current if stream is None else streams.handle_of(stream)
            if not handle or (handle > streams.PER_THREAD and not streams.is_capturing(handle)):
                try:
                    self.queue(call, handle, early)
                except OtherContext:  # asking first would cost each launch more
                    pass
                else:
                    if handle != current:
                        with contexts.current(self.device):
                            lifetimes.keep(handle, call.owners)
                    return
        with streams.Order(call.owners, self.device).entered(stream, keep=[self]) as handle:
            self.queue(call, handle, early)
