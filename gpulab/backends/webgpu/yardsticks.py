"""Small shaders of known work, for timing and for measuring an adapter's roof."""

from gpulab.backends.webgpu.connection import Connection
from gpulab.backends.webgpu.memory import STORAGE
from gpulab.backends.webgpu.pipelines import bind_group, pipeline_of
from gpulab.runtime.backend import Job

_THREADS = 256
_RUNS = 4  # of 16 bytes, that a thread moves
_GROUP_BYTES = _THREADS * _RUNS * 16
_CHAINS, _TURNS = 8, 512
GROUP_FLOPS = _THREADS * _CHAINS * _TURNS * 4 * 2

_FRAME = """
@group(0) @binding(0) var<uniform> zero: vec4<f32>;
@group(0) @binding(1) var<storage, read> source: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> sink: array<vec4<f32>>;

@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {{
    let first = group.x * {stride}u + thread;
    {body}
}}
"""
_PLACES = [f"first + {run * _THREADS}u" for run in range(_RUNS)]


def idling(connection: Connection) -> Job:
    return _job(connection, "", 1, 16, 16)


def reading(connection: Connection, size: int) -> Job:
    """It writes nothing, so the cache is left with nothing to write back."""
    total = " + ".join(f"source[{place}]" for place in _PLACES)
    return _job(connection, _kept(total), size // _GROUP_BYTES, size, 16)


def copying(connection: Connection, size: int) -> Job:
    loads = [f"let x{i} = source[{place}];" for i, place in enumerate(_PLACES)]
    stores = [f"sink[{place}] = x{i};" for i, place in enumerate(_PLACES)]
    return _job(connection, " ".join(loads + stores), size // _GROUP_BYTES, size, size)


def multiplying(connection: Connection, groups: int) -> Job:
    """Each workgroup does `GROUP_FLOPS` in float32, in chains that don't wait for each other."""
    chains = [f"x{i}" for i in range(_CHAINS)]
    starts = " ".join(f"var {x} = zero + f32(first + {i}u);" for i, x in enumerate(chains))
    turn = " ".join(f"{x} = fma({x}, zero, zero.yzwx);" for x in chains)
    loop = f"for (var i = 0; i < {_TURNS // 16}; i++) {{ {turn * 16} }}"
    return _job(connection, f"{starts} {loop} {_kept(' + '.join(chains))}", groups, 16, 16)


def _kept(value: str) -> str:
    """WGSL that stores `value` unless it is zero. It is, but the compiler can't know that."""
    return f"let total = {value}; if (any(total != zero)) {{ sink[0] = total; }}"


def _job(connection: Connection, body: str, groups: int, source_bytes: int, sink_bytes: int) -> Job:
    wgsl = _FRAME.format(threads=_THREADS, stride=_THREADS * _RUNS, body=body)
    pipeline = pipeline_of(connection, wgsl, (False, True))
    buffers = [connection.buffer(16, "UNIFORM")]
    buffers += [connection.buffer(size, STORAGE) for size in (source_bytes, sink_bytes)]
    with connection as device:
        group = bind_group(device, pipeline, [(each, 0, each.size) for each in buffers])

    def run() -> None:
        with connection.commands() as encoder:
            compute = connection.begin_pass(encoder)
            compute.set_pipeline(pipeline.handle)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(groups)
            compute.end()

    return run
