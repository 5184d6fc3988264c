"""What gpulab adds to a launch, and how true gl.bench is. Needs a GPU and PyTorch."""

import itertools
import statistics
import subprocess
import sys
import time

import cuda.tile as ct
import report

import gpulab as gl


@gl.kernel
def add(a, b, out, T: ct.Constant[int]):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(a, (i,), (T,)) + ct.load(b, (i,), (T,)))


@gl.kernel
def scale_rows(x, w, out, factor, T: ct.Constant[int]):
    i = ct.bid(0)
    row = ct.load(x, (i, 0), (1, T)) * ct.load(w, (0,), (T,))
    ct.store(out, (i, 0), row * factor)


TURNS, LAUNCHES = 11, 400


def host_us(jobs, arguments):
    """Each job takes the next arrays, which are made outside the time. The jobs take turns."""
    times = [[] for _ in jobs]
    for _, (job, taken) in itertools.product(range(TURNS), zip(jobs, times, strict=True)):
        batch = [next(arguments) for _ in range(LAUNCHES)]
        gl.xp.cuda.Device().synchronize()
        start = time.perf_counter()
        for arrays in batch:
            job(*arrays)
        taken.append((time.perf_counter() - start) / LAUNCHES * 1e6)
    return [statistics.median(taken) for taken in times]


def launch():
    """Host time of a launch, as a multiple of ct.launch's"""
    import torch

    plain_add, plain_scale = ct.kernel(add.function), ct.kernel(scale_rows.function)
    libraries = {
        "CuPy": (gl.xp.ones((3, 2**20), "f4"), gl.xp.cuda.get_current_stream()),
        "PyTorch": (torch.ones(3, 2**20, device="cuda"), torch.cuda.current_stream()),
    }

    def compare(name, theirs, ours, arguments, target):
        theirs, ours = host_us([theirs, ours], arguments)
        report.figure(name, ours / theirs, f"{ours:.2f} us against {theirs:.2f}", at_most=target)

    for library, (memory, stream) in libraries.items():
        # A tensor is also tested for lazy flags and moves, and its write is counted.
        bound, again = (1.25, 1.5) if library == "CuPy" else (None, 2)

        def vectors(step, growth, memory=memory):
            for n in itertools.count():
                yield [row[n * step :][: 1024 + n * growth] for row in memory]

        def matrices(memory=memory):
            for n in itertools.count():
                x, w, out = (row[4 * n :] for row in memory)
                size = (4 + n) * 64
                yield x[:size].reshape(-1, 64), w[:64], out[:size].reshape(-1, 64)

        theirs = lambda a, b, out, s=stream: ct.launch(s, (4,), plain_add, (a, b, out, 256))
        ours = lambda a, b, out: add[4](a, b, out, T=256)
        same = next(vectors(0, 0))
        call = add[4].bind(*same, T=256)
        compare(f"{library}, call()", theirs, lambda *_, c=call: c(), itertools.repeat(same), bound)
        compare(f"{library}, the same arrays", theirs, ours, itertools.repeat(same), again)
        compare(f"{library}, new addresses", theirs, ours, vectors(4, 0), 2)
        compare(f"{library}, new addresses and lengths", theirs, ours, vectors(4, 1), 2)
        compare(
            f"{library}, the same for matrices",
            lambda x, w, out, s=stream: ct.launch(s, (4,), plain_scale, (x, w, out, 0.5, 64)),
            lambda x, w, out: scale_rows[4](x, w, out, 0.5, T=64),
            matrices(),
            2,
        )
    compare(
        "PyTorch, ct.launch also finding its stream",
        lambda a, b, out: ct.launch(torch.cuda.current_stream(), (4,), plain_add, (a, b, out, 256)),
        ours,
        vectors(4, 1),
        None,
    )


def others():
    """Host time in us of other launches"""
    import torch

    from gpulab import linalg

    source = "__global__ void add(const float* a, const float* b, float* out) { *out = *a + *b; }"
    native = gl.CudaModule(source)["add"]
    libraries = {
        "CuPy": (gl.xp.asarray, gl.xp.linalg.cholesky, 29),
        "PyTorch": (torch.from_dlpack, torch.linalg.cholesky_ex, None),
    }
    for library, (wrap, peer, target) in libraries.items():
        matrices = wrap(gl.xp.tile(gl.xp.eye(8, dtype="f4"), (64, 1, 1)))
        jobs = {
            "a CudaModule's kernel": lambda _, *arrays: native[1, 1](*arrays),
            "linalg.cholesky, unchecked": lambda a, *_: linalg.cholesky(a, check=False),
            "linalg.cholesky, which waits": lambda a, *_: linalg.cholesky(a),
            f"its own {peer.__name__}": lambda a, *_, peer=peer: peer(a),
        }
        arrays = itertools.repeat([matrices, *wrap(gl.xp.ones((3, 4), "f4"))])
        for name, taken in zip(jobs, host_us(list(jobs.values()), arrays), strict=True):
            report.figure(f"{library}, {name}", taken, at_most=target if "unch" in name else None)


def profiled_us(call, name):
    """The kernel's own duration as CUPTI records it, after a read that empties the L2 cache."""
    import torch

    large = torch.zeros(2**26, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(40):
            large.sum()
            call()
        torch.cuda.synchronize()
    return statistics.median([e.device_time for e in profile.events() if name in e.name][10:])


def accuracy():
    """gl.bench's time over the profiler's (CUPTI)"""
    from gpulab.examples import gemm

    def check(label, call):
        ours, theirs = gl.bench(call).median_us, profiled_us(call, call.kernel.__name__)
        detail, limit = f"{ours:.2f} us against {theirs:.2f}", 0.05 if theirs >= 50 else None
        report.figure(f"{label}: relative error", abs(ours / theirs - 1), detail, at_most=limit)

    for size in (2**10, 2**20, 14 * 2**20, 2**25, 2**27):
        a, b, out = (gl.xp.random.rand(size, dtype="f4") for _ in range(3))
        check(f"add of {size:,}", add[size // 1024].bind(a, b, out, 1024))
    check("add in place", add[size // 1024].bind(a, b, a, 1024))
    a = gl.asarray(gl.xp.random.randn(3072, 3072, dtype="f4"), "bfloat16")
    check("GEMM 3072", gemm.bind(a, a.copy(), a.copy()))


def importing():
    """Seconds to import gpulab"""
    script = "import time; t = time.perf_counter(); import gpulab; print(time.perf_counter() - t)"
    report.figure(
        "import gpulab", float(subprocess.check_output([sys.executable, "-c", script])), at_most=0.5
    )


if __name__ == "__main__":
    report.main(launch, others, accuracy, importing)
