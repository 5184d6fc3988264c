"""Finds the adapters that wgpu can reach, and chooses one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from gpulab import forking
from gpulab.backends.webgpu.capabilities import FEATURES, Capabilities
from gpulab.errors import DeviceError
from gpulab.results import SOFTWARE, listed

INSTALL_EXTRA = 'In gpulab\'s folder, run: pip install ".[webgpu]"'
INSTALL_DRIVER = (
    "Install your GPU's Vulkan driver. On Debian and Ubuntu, mesa-vulkan-drivers has AMD's, "
    "Intel's, and a software adapter that needs no GPU."
)
# By wgpu's name for each kind, the best first.
_KINDS = {
    "DiscreteGPU": "discrete GPU",
    "IntegratedGPU": "integrated GPU",
    "Unknown": "GPU",
    "CPU": "software, on the CPU",
}
# The limits that each of `Capabilities`' numbers must keep to.
LIMITS = {
    "threads": ("max-compute-invocations-per-workgroup", "max-compute-workgroup-size-x"),
    "workgroup_bytes": ("max-compute-workgroup-storage-size",),
    "bindings": ("max-storage-buffers-per-shader-stage",),
    "binding_bytes": ("max-storage-buffer-binding-size",),
}
_finding = forking.Lock()


@dataclass(frozen=True, eq=False)
class Adapter:
    """`handle` is wgpu's. `api` is what it goes through, such as Vulkan."""

    handle: Any
    model: str
    kind: str
    api: str

    @property
    def software(self) -> bool:
        return self.kind == _KINDS["CPU"]

    @property
    def discrete(self) -> bool:
        return self.kind == _KINDS["DiscreteGPU"]

    @property
    def name(self) -> str:
        return f"{SOFTWARE} {self.model}" if self.software else self.model

    def capabilities(self, standard: bool) -> Capabilities:
        """With `standard`, only what every adapter has."""
        cuts_loops = "llvmpipe" in self.model
        if standard:
            return Capabilities(cuts_loops=cuts_loops)
        limits = self.handle.limits
        numbers = {name: min(limits[key] for key in keys) for name, keys in LIMITS.items()}
        return Capabilities(FEATURES & self.handle.features, cuts_loops=cuts_loops, **numbers)


def wgpu() -> Any:
    try:
        return import_module("wgpu")
    except ImportError:
        raise DeviceError(f"WebGPU needs wgpu, which is not installed. {INSTALL_EXTRA}") from None


def adapters() -> tuple[Adapter, ...]:
    """One or more, the best first."""
    with _finding:
        if found := _found():
            return found
    raise DeviceError(f"WebGPU has no adapter on this machine. {INSTALL_DRIVER}")


@cache
def _found() -> tuple[Adapter, ...]:
    library = wgpu()
    with forking.unforked(), _without_a_display():
        with suppress(RuntimeError):  # the program has used wgpu already, with its own settings
            import_module("wgpu.backends.wgpu_native.extras").set_instance_extras(["Primary"])
        handles = library.gpu.enumerate_adapters_sync()
    found = []
    for handle in handles:
        info = handle.info
        kind, api = _KINDS.get(info["adapter_type"], "GPU"), info["backend_type"]
        if not api.startswith("OpenGL"):  # the same hardware again, with lower limits
            found.append(Adapter(handle, info["device"].partition(" (LLVM ")[0], kind, api))
    return tuple(sorted(found, key=lambda adapter: [*_KINDS.values()].index(adapter.kind)))


@contextmanager
def _without_a_display() -> Iterator[None]:
    """Mesa has a layer that asks Wayland which GPU is the display's, and complains if it can't."""
    told = {"XDG_RUNTIME_DIR", "NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"}
    if not told.isdisjoint(os.environ):
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        del os.environ["NODEVICE_SELECT"]


def chosen() -> int:
    """The place among `adapters()` of the one that GPULAB_WEBGPU_ADAPTER names, or of the best."""
    wanted = os.environ.get("GPULAB_WEBGPU_ADAPTER", "").strip()
    names = [f"{adapter.name} ({adapter.api})" for adapter in adapters()]
    for place, name in enumerate(names):
        if wanted.casefold() in name.casefold():
            return place
    raise DeviceError(
        f"GPULAB_WEBGPU_ADAPTER is {wanted!r}, which is part of no adapter's name. "
        f"This machine has {listed(names)}."
    )


def keeps_to_the_standard() -> bool:
    given = os.environ.get("GPULAB_WEBGPU_STANDARD", "").strip()
    if given not in ("", "0", "1"):
        raise DeviceError(f"GPULAB_WEBGPU_STANDARD is {given!r}. Set it to 1 or 0, or unset it.")
    return given == "1"
