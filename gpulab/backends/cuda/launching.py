"""Makes a call's launch by the rule for streams."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gpulab.backends.cuda import contexts, lifetimes, streams
from gpulab.backends.cuda.functions import Node
from gpulab.runtime.backend import Executable


class GpuCode(Executable):
    """For calls whose arrays are from the libraries of `owners`. It holds none of them."""

    def __init__(self, owners: Sequence[Any], device: int) -> None:
        self.device, self._shortcut = device, streams.Order(owners, device).shortcut()

    @abstractmethod
    def queue(self, call: Any, stream: int, early: bool = False) -> None:
        """The caller sees to the context, to order and to lifetimes."""

    @abstractmethod
    def nodes(self, call: Any) -> list[Node]:
        """The same work for a graph. What CuPy does here must be done before the graph runs."""

    def launch(self, call: Any, stream: Any, options: Mapping[str, Any] | None) -> None:
        early = options is not None and options["programmatic_dependent_launch"]
        handle = current = self._shortcut()
        if stream is not None:
            handle = streams.handle_of(stream)
        if current is not None and handle == current:
            self.queue(call, current, early)
        elif current is not None and handle is not None and not streams.is_capturing(handle):
            with contexts.current(self.device):
                self.queue(call, handle, early)
                lifetimes.keep(handle, call.owners)
        else:
            with streams.Order(call.owners, self.device).entered(stream, keep=[self]) as handle:
                self.queue(call, handle, early)
