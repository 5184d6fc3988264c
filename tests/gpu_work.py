"""Ways to make GPU work late, to capture it, and to run it elsewhere."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import gpulab as gl
from gpulab.backends.cuda import contexts, driver

_SPIN = """
extern "C" __global__ void spin(long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
}"""


@functools.cache
def _spin_kernel():
    return gl.xp.RawKernel(_SPIN, "spin")


class CuPy:
    def array(self, host):
        return gl.xp.array(host)

    def host(self, array):
        return array.get()

    def side_stream(self):
        return gl.xp.cuda.Stream(non_blocking=True)

    def delay(self, seconds=0.1):
        _spin_kernel()((1,), (1,), (np.int64(seconds * 1e9),))

    def capture(self, work):
        """The result of `work`, and a function that replays it and waits."""
        with self.side_stream() as stream:
            stream.begin_capture(gl.xp.cuda.runtime.streamCaptureModeGlobal)
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return result, lambda: (graph.launch(), contexts.synchronize(0))


class PyTorch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def array(self, host):
        return self.torch.tensor(host, device="cuda")

    def host(self, array):
        return array.cpu().numpy()

    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def delay(self, seconds=0.1):
        self.torch.cuda._sleep(int(seconds * 1.5e9))

    def capture(self, work):
        gc.collect()  # one of PyTorch's own graphs that is collected during a capture spoils it
        with self.torch.cuda.graph(graph := self.torch.cuda.CUDAGraph()):
            result = work()
        return result, lambda: (graph.replay(), contexts.synchronize(0))


LIBRARIES = {"cupy": CuPy, "torch": PyTorch}


def fill_late(library, array, values):
    """Queues the copy behind a delay on the library's current stream."""
    source = library.array(values)
    contexts.synchronize(0)
    library.delay()
    array[...] = source


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@functools.cache
def _second_context():
    cuda = driver.api()
    context = driver.checked(cuda.cuCtxCreate(None, 0, driver.checked(cuda.cuDeviceGet(0))))
    cuda.cuCtxPopCurrent()
    return context


@contextmanager
def another_context():
    """A second context on the card, whose default stream is its own, as another GPU's would be."""
    cuda = driver.api()
    driver.checked(cuda.cuCtxPushCurrent(_second_context()))
    try:
        yield
    finally:
        left = driver.checked(cuda.cuCtxPopCurrent())
    assert left == _second_context(), "the thread's context was changed"
