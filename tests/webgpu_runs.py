"""Runs a call of NumPy's arrays on WebGPU and on the CPU, each on copies."""

import numpy as np

import gpulab as gl
from gpulab.measure.copies import Copy, arrays_on, memory_spans


def moved(call, device):
    """The call on WebGPU arrays, with the same strides, alignment and aliasing."""
    memory = {span: span.allocate(device) for span in memory_spans(call)}
    for span, copy in memory.items():
        span.copy_to(copy)
    return call.on(arrays_on(memory))


def standard(device):
    """The same adapter, with only what every browser has."""
    return device.backend.device(device.index | 1)


def answer(call):
    call()
    return {array.name: gl.to_numpy(array.owner) for array in call.arrays}


def assert_agrees(call, device, rtol=0):
    """With `rtol`, floats may differ by that share of the largest."""
    got, right = answer(moved(call, device)), answer(Copy(call, everything=True).call)
    for name, values in right.items():
        if rtol and values.dtype.kind not in "biu":
            x, y = got[name].astype("f8"), values.astype("f8")
            np.testing.assert_allclose(x, y, 0, rtol * np.nanmax(abs(y)), err_msg=name)
        else:
            wide = values.dtype if values.dtype.kind in "biu" else "f8"
            np.testing.assert_array_equal(got[name].astype(wide), values.astype(wide), name)
