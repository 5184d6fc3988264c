"""Has the driver compile a shader."""

from functools import lru_cache
from typing import Any, NamedTuple

from gpulab import forking
from gpulab.backends.webgpu.adapters import wgpu
from gpulab.backends.webgpu.connection import Connection, brief, is_loss
from gpulab.errors import CompileError


class ComputePipeline(NamedTuple):
    """wgpu's pipeline, and the layout of its one bind group."""

    handle: Any
    layout: Any


@lru_cache(maxsize=256)
def pipeline_of(connection: Connection, wgsl: str, writable: tuple[bool, ...]) -> ComputePipeline:
    """Binding 0 holds uniforms, and a storage buffer follows for each of `writable`.

    The layout is given, since wgpu would leave out a binding that the shader doesn't mention.
    """
    kinds = ["uniform", *("storage" if each else "read-only-storage" for each in writable)]
    entries = [
        {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
        for number, kind in enumerate(kinds)
    ]
    with connection as device, forking.unforked():
        try:
            layout = device.create_bind_group_layout(entries=entries)
            handle = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": device.create_shader_module(code=wgsl), "entry_point": "main"},
            )
        except wgpu().GPUError as error:
            if is_loss(error):
                raise
            raise CompileError(
                f"The {connection.name} can't compile this kernel's shader: {brief(error)}"
            ) from None
    return ComputePipeline(handle, layout)


def bind_group(device: Any, pipeline: ComputePipeline, ranges: list[tuple[Any, int, int]]) -> Any:
    """Each range is a buffer, an offset and a size."""
    entries = [
        {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": size}}
        for number, (buffer, offset, size) in enumerate(ranges)
    ]
    return device.create_bind_group(layout=pipeline.layout, entries=entries)
