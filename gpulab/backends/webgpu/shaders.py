"""From a program to its shader."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpulab.backends.webgpu import wgsl
from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.threads.interface import Failure, Signature
from gpulab.backends.webgpu.threads.lowering import lower
from gpulab.errors import LaunchError
from gpulab.tileir import Program


@dataclass(frozen=True, eq=False)
class Shader:
    """Its entry point is `main`. A thread holds at most `elements` of any one tile.

    If it has `failures`, its last binding is its status: four words that start at zero.
    """

    wgsl: str
    threads: int
    workgroup_bytes: int
    elements: int
    failures: tuple[Failure, ...]

    def raise_failure(self, status: bytes) -> None:
        """If the status that a launch left tells of one."""
        number, *block = np.frombuffer(status, "<i4", 4).tolist()
        if number:
            what, reason, location = self.failures[number % 2**31 - 1]
            error = LaunchError(f"{what} in block {tuple(block)}{reason}", location)
            error.block = tuple(block)
            raise error


@lru_cache(maxsize=256)
def shader_of(program: Program, signature: Signature, capabilities: Capabilities) -> Shader:
    code, elements, failures = lower(program, signature, capabilities)
    return Shader(wgsl.render(code), code.threads, code.workgroup_bytes, elements, failures)
