"""A Jupyter lab for GPU kernels. Each public name is loaded when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpulab.errors import CompileError, DeviceError, Error, GraphError, LaunchError

if TYPE_CHECKING:
    from gpulab.callbacks.functions import cfunc
    from gpulab.callbacks.modules import CudaModule
    from gpulab.chunks.mapping import map_chunks
    from gpulab.chunks.reading import explain_zarr, from_zarr
    from gpulab.chunks.remapping.remap import remap
    from gpulab.chunks.writing import to_zarr
    from gpulab.derive.exporting.export import export
    from gpulab.derive.gradients import grad
    from gpulab.graphs.graph import Graph
    from gpulab.graphs.plan import Plan
    from gpulab.graphs.scheduler import get
    from gpulab.graphs.trace import Trace
    from gpulab.measure.autotuned.launching import autotune
    from gpulab.measure.checking import check
    from gpulab.measure.comparing import compare
    from gpulab.measure.debugging import debug
    from gpulab.measure.profiling import profile
    from gpulab.measure.resources import inspect
    from gpulab.measure.sweeping import sweep
    from gpulab.measure.timing import bench
    from gpulab.measure.tuning import tune
    from gpulab.pytorch.defining import torch_op
    from gpulab.runtime.call import Call
    from gpulab.runtime.kernel import Kernel, kernel, launch
    from gpulab.runtime.transfer import asarray, to_numpy
    from gpulab.stats.costs import objective
    from gpulab.stats.fitting import minimize
    from gpulab.stats.integration import integrate
    from gpulab.stats.sampling import sample

__version__ = "0.1.0"

_HOMES = {
    "Call": "runtime.call",
    "Kernel": "runtime.kernel",
    "kernel": "runtime.kernel",
    "launch": "runtime.kernel",
    "asarray": "runtime.transfer",
    "to_numpy": "runtime.transfer",
    "inspect": "measure.resources",
    "bench": "measure.timing",
    "profile": "measure.profiling",
    "compare": "measure.comparing",
    "check": "measure.checking",
    "sweep": "measure.sweeping",
    "debug": "measure.debugging",
    "tune": "measure.tuning",
    "export": "derive.exporting.export",
    "grad": "derive.gradients",
    "autotune": "measure.autotuned.launching",
    "cfunc": "callbacks.functions",
    "CudaModule": "callbacks.modules",
    "minimize": "stats.fitting",
    "objective": "stats.costs",
    "integrate": "stats.integration",
    "sample": "stats.sampling",
    "Graph": "graphs.graph",
    "Plan": "graphs.plan",
    "Trace": "graphs.trace",
    "get": "graphs.scheduler",
    "map_chunks": "chunks.mapping",
    "remap": "chunks.remapping.remap",
    "to_zarr": "chunks.writing",
    "from_zarr": "chunks.reading",
    "explain_zarr": "chunks.reading",
    "torch_op": "pytorch.defining",
}

__all__ = [
    "Call",
    "CompileError",
    "CudaModule",
    "DeviceError",
    "Error",
    "Graph",
    "GraphError",
    "Kernel",
    "LaunchError",
    "Plan",
    "Trace",
    "asarray",
    "autotune",
    "bench",
    "cfunc",
    "check",
    "compare",
    "debug",
    "explain_zarr",
    "export",
    "from_zarr",
    "get",
    "grad",
    "inspect",
    "integrate",
    "kernel",
    "launch",
    "map_chunks",
    "minimize",
    "objective",
    "profile",
    "remap",
    "sample",
    "sweep",
    "to_numpy",
    "to_zarr",
    "torch_op",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "xp":
        return import_module("gpulab.runtime.devices").default_device().xp
    if name not in _HOMES:
        raise AttributeError(f"module 'gpulab' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gpulab.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "xp"])


def load_ipython_extension(shell: Any) -> None:
    import_module("gpulab.notebook.magics").register(shell)
