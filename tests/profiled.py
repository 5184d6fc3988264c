"""Varied launches to profile, and one profile that was recorded on an H100.

`python tests/profiled.py NAME...` makes each launch once, for ncu to watch. With `record FILE`, on a
GPU, it makes tests/cases/profile.npz again.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import cuda.tile as ct
import numpy as np

import gpulab as gl
from gpulab.backends.cuda.native_call import MachineCode
from gpulab.backends.cuda.pc_sampling import WarpState
from gpulab.backends.cuda.watching import Watched, watch
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, twist
from gpulab.measure.listings import NativeListings
from gpulab.measure.profiling import profile_of

CUDA = """\
__device__ __noinline__ double series(double x) {
  double sum = 0;
  for (int k = 1; k < 24; ++k)
    sum += x / (k + x);
  return sum;
}

__global__ void chase(const int* next, float* out) {
  __shared__ float near[256];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  int far = next[i];
  int farther = next[far];
  near[threadIdx.x] = farther * 0.5f;
  __syncthreads();  // <img src=x onerror=alert(1)>
  out[i] = near[255 - threadIdx.x];
}

__global__ void summed(double* x) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  x[i] = series(x[i]);
}
"""


@gl.kernel
def stencil(x, out):
    index = (ct.bid(1), ct.bid(0))
    rows, columns = out.shape

    def shifted(down, right):
        window = x.slice(0, down, down + rows).slice(1, right, right + columns)
        return ct.load(window, index, (4, 128), allow_tma=False)

    centre = shifted(1, 1)
    around = shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2)
    ct.store(out, index, centre + 0.2 * (around - 4 * centre), allow_tma=False)


def normal(*shape, dtype="float32"):
    return gl.asarray(gl.xp.random.default_rng(0).standard_normal(shape, "float32"), dtype)


def integers(count, below):
    return gl.xp.random.default_rng(0).integers(0, below, count, "int32")


def square(dtype="bfloat16"):
    return normal(4096, 4096, dtype=dtype)


def cuda(name, *arrays):
    return gl.CudaModule(CUDA)[name][len(arrays[0]) // 256, 256].bind(*arrays)


CALLS = {
    "softmax": lambda: softmax.bind(square("float32"), square("float32")),
    "layer_norm": lambda: layer_norm.bind(square(), normal(4096), normal(4096), square()),
    "stencil": lambda: stencil[32, 1024].bind(normal(4098, 4098), square("float32")),
    "histogram": lambda: histogram.histogram[2**12].bind(
        integers(2**22, 256), gl.xp.zeros((16, 256), "int32"), 1024
    ),
    "gemm": lambda: gemm.bind(square(), square(), square()),
    "twist": lambda: twist.bind(square("float8_e4m3fn"), square(), square()),
    "attention": lambda: attention.bind(*(normal(16, 2048, 128, dtype="bfloat16") for _ in "qkvo")),
    "chase": lambda: cuda("chase", integers(2**24, 2**24), normal(2**24)),
    "summed": lambda: cuda("summed", normal(2**20, dtype="float64") ** 2),
}


def record(file):
    call = CALLS["chase"]()
    code = call.machine_code(call.device.arch)
    found = watch(call.device, call, code.cubin, code.symbol, lambda: None)
    notes = [call.device.name, list(found.samples.items()), found.launches, found.counters]
    np.savez_compressed(file, cubin=np.frombuffer(code.cubin, "u1"), notes=json.dumps(notes))


def recorded():
    """The profile of `chase`. Its machine code is recorded too, since compilers differ."""
    stored = np.load(Path(__file__).parent / "cases" / "profile.npz")
    device, samples, *rest = json.loads(stored["notes"].item())
    call = cuda("chase", np.zeros(256, "i4"), np.zeros(256, "f4"))
    code = call.machine_code("sm_90")
    listings = NativeListings(MachineCode(stored["cubin"].tobytes(), code.symbol, code.source))
    counted = Counter({WarpState(*state): count for state, count in samples})
    return profile_of(call, device, listings, Watched(counted, *rest))


if __name__ == "__main__" and sys.argv[1] == "record":
    record(sys.argv[2])
elif __name__ == "__main__":
    for name in sys.argv[1:]:
        (call := CALLS[name]())()
        call.device.wait()
