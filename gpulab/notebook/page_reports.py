"""What a page says of its adapter and of its times. None of it is taken on trust."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.errors import DeviceError
from gpulab.results import SOFTWARE

_ON_THE_CPU = re.compile(r"swiftshader|llvmpipe|lavapipe|software|\bwarp\b|basic render", re.I)
_MAX_NAME, _MAX_SAMPLES = 80, 1000
# The least of each limit is that of WebGPU's compatibility mode. More than the most is left unused.
_LIMITS = {
    "maxComputeInvocationsPerWorkgroup": (128, 1024),
    "maxComputeWorkgroupSizeX": (128, 1024),
    "maxComputeWorkgroupStorageSize": (2**14, 2**16),
    "maxStorageBuffersPerShaderStage": (4, 64),
    "maxStorageBufferBindingSize": (2**27, 2**31),
    "maxBufferSize": (2**27, 2**31),
}


def _field(given: Any, name: str, kind: Any) -> Any:
    value = given.get(name) if isinstance(given, dict) else None
    if type(value) is not kind:
        raise _unreadable(name, value)
    return value


def _unreadable(name: str, value: Any) -> DeviceError:
    return DeviceError(f"The page gave {value!r:.60} as `{name}`. Reload it, and try again.")


@dataclass(frozen=True)
class PageAdapter:
    """`name` is the browser's own, which often tells only the maker and the family."""

    name: str
    software: bool
    capabilities: Capabilities

    @classmethod
    def of(cls, facts: Any) -> "PageAdapter":
        """From `AdapterFacts` in extension/src/widgets/webgpu/session.ts."""
        names = _field(facts, "names", list)
        if not all(isinstance(each, str) for each in names):
            raise _unreadable("names", names)
        words = ("".join(filter(str.isprintable, word)) for word in " ".join(names).split())
        name = " ".join(filter(None, words))[:_MAX_NAME] or "unnamed adapter"
        software = _field(facts, "fallback", bool) or bool(_ON_THE_CPU.search(name))
        limits = []
        for limit, (least, most) in _LIMITS.items():
            if (value := _field(_field(facts, "limits", dict), limit, int)) < least:
                raise DeviceError(
                    f"This adapter's `{limit}` is {value:,}, and {least:,} is needed."
                )
            limits.append(min(value, most))
        threads, width, workgroup_bytes, bindings, *sizes = limits
        capabilities = Capabilities(
            threads=1 << (min(threads, width).bit_length() - 1),
            workgroup_bytes=workgroup_bytes,
            bindings=bindings,
            binding_bytes=min(sizes),
            # A browser may hide which software it has, so any but SwiftShader is taken for Mesa's.
            cuts_loops=software and "swiftshader" not in name.lower(),
        )
        return cls(name, software, capabilities)

    @property
    def device(self) -> str:
        """What a `Timing` calls it. No device of the lab's has such a name, so their times never mix."""
        return f"{SOFTWARE} " * self.software + f"{self.name} in the browser"


@dataclass(frozen=True)
class PageTimes:
    """Each sample is the mean of `repeats` launches. With no `timestamps`, the page's clock took it."""

    samples_us: tuple[float, ...]
    repeats: int
    timestamps: bool

    @classmethod
    def of(cls, times: Any) -> "PageTimes":
        """From `Times` in extension/src/widgets/webgpu/timing.ts."""
        samples, repeats = _field(times, "samples_us", list), _field(times, "repeats", int)
        numbers = all(type(each) in (int, float) and abs(each) < 1e12 for each in samples)
        if not (numbers and 0 < len(samples) <= _MAX_SAMPLES):
            raise _unreadable("samples_us", samples)
        if repeats < 1:
            raise _unreadable("repeats", repeats)
        return cls(tuple(map(float, samples)), repeats, _field(times, "timestamps", bool))

    @property
    def resolved(self) -> bool:
        """A sample is a difference of two times, so one that is lost in their noise may be negative."""
        return bool(np.quantile(self.samples_us, 0.25) > 0)
