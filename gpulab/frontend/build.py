"""One kernel with today's globals, and all that has been compiled from it."""

import re
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol, TypeVar

import cuda.tile as ct

from gpulab import forking, tileir
from gpulab.frontend.exporting import definition_of, export
from gpulab.frontend.freezing import Frozen
from gpulab.tileir.identity import Identity, identity_of

T = TypeVar("T")


class Arguments(Protocol):
    """What a build needs of a `Binding`.

    `key` stands for `constraints` in a dict. Only the `arch` of the device is read.
    """

    key: tuple
    constraints: list[Any]
    device: Any


class Build:
    """A frozen copy of a kernel's function. `made` caches all that is compiled from it."""

    def __init__(self, function: FunctionType, hints: dict[str, Any]) -> None:
        self.frozen, self.hints = Frozen(function), hints
        self.stale = self.frozen.stale
        self.symbol = re.sub(r"\W|^\d", "_", function.__name__, flags=re.ASCII) + "_kernel"
        self._kernel = ct.kernel(self.frozen.function, **hints)
        self.definition = definition_of(self._kernel)
        self._making: dict[tuple, forking.Lock] = {}
        self.made: dict[tuple, Any] = {}
        self.pinned: Any = None  # the kernel that `Kernel.pinned` has made from this build

    def once(self, key: tuple, make: Callable[[], T]) -> T:
        """Threads that want the same thing wait for the first. Other things are made meanwhile."""
        if key not in self.made:
            with self._making.setdefault(key, forking.Lock()):
                if key not in self.made:
                    self.made[key] = make()
        return self.made[key]

    def bytecode(self, binding: Arguments, arch: str | None = None) -> bytes:
        given = self._kernel, binding.constraints, self.symbol, arch
        code = self.once(("bytecode", binding.key, arch), lambda: export(*given))
        self.made["last",] = binding.key, binding.constraints
        return code

    def last_compiled(self) -> Arguments | None:
        """What was assumed of the latest arguments that compiled. It has no device."""
        key, constraints = self.made.get(("last",), (None, None))
        return None if key is None else SimpleNamespace(key=key, constraints=constraints)

    def identity(self, binding: Arguments, arch: str | None) -> Identity:
        key = "identity", binding.key, arch
        return self.once(key, lambda: identity_of(self.bytecode(binding, arch)))

    def program(self, binding: Arguments) -> tileir.Program:
        read = lambda: tileir.read_program(self.bytecode(binding, binding.device.arch))
        return self.once(("program", binding.key), read)
