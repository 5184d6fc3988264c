"""gl.map_chunks beside plain Dask and CuPy, from host memory to host memory. Needs a GPU."""

import time

import cuda.tile as ct
import dask.array as da
import numpy as np
import report

import gpulab as gl

CHUNK, CHUNKS = 2**24, 64  # 64 MiB each, and 4 GiB in all


@gl.kernel
def celsius(x, out):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (1024,)) - 273.15)


@gl.kernel
def peak(x, out):
    ct.store(out, (ct.bid(0),), ct.max(ct.load(x, (ct.bid(0),), (1024,)), 0, keepdims=True))


launch = celsius[lambda args: ct.cdiv(args["out"].size, 1024)]


def plain(chunk):
    x = gl.xp.asarray(chunk)
    launch(x, out := gl.xp.empty_like(x))
    return out.get()


def best_seconds(*jobs, turns=3, before=lambda: None):
    best = [float("inf")] * len(jobs)
    for _ in range(turns):
        for number, job in enumerate(jobs):
            before()
            start = time.perf_counter()
            job()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def pinned_gb_per_s():
    """Each way, with both directions busy at once."""
    import cupyx

    cupy = gl.xp
    (there, back), streams = (
        cupy.zeros((2, CHUNK), "f4"),
        [cupy.cuda.Stream(non_blocking=True) for _ in "ab"],
    )
    source, target = cupyx.zeros_pinned((2, CHUNK), "f4")

    def copy():
        for _ in range(16):
            there.set(source, streams[0])
            back.get(streams[1], out=target, blocking=False)
        cupy.cuda.Device().synchronize()

    return 16 * source.nbytes / best_seconds(copy)[0] / 1e9


def throughput():
    """4 GiB of float32 in chunks of 64 MiB, on Dask's threads"""
    source, target = np.full(CHUNK * CHUNKS, 300, "f4"), np.ones(CHUNK * CHUNKS, "f4")
    x = da.map_blocks(
        lambda block_id: source.reshape(CHUNKS, -1)[block_id[0]],
        chunks=((CHUNK,) * CHUNKS,),
        meta=source[:0],
    )
    results, limit = (
        (gl.map_chunks(launch, x), x.map_blocks(plain, meta=source[:0])),
        pinned_gb_per_s(),
    )

    def put(chunk, block_id):
        target.reshape(CHUNKS, -1)[block_id[0]] = chunk
        return chunk[:1].copy()

    def measure(name, consume):
        seconds = best_seconds(*(consume(result).compute for result in results), turns=2)
        ours, theirs = (source.nbytes / each / 1e9 for each in seconds)
        report.figure(
            f"{name}: times plain map_blocks",
            ours / theirs,
            f"{ours:.1f} GB/s against {theirs:.1f}",
            at_least=2,
        )
        report.figure(f"{name}: GB/s", ours, f"pinned copies {limit:.1f} each way", at_least=25)

    measure("stored in host memory", lambda y: y.map_blocks(put, chunks=(1,), meta=source[:0]))
    assert target.min() == target.max() == np.float32(300) - np.float32(273.15)
    measure("reduced by Dask", lambda y: y.max())
    peaks = gl.map_chunks(peak[lambda args: args["out"].size], x, coarsen=1024).max()
    [seconds] = best_seconds(peaks.compute)
    report.figure("reduced by the kernel: GB/s", source.nbytes / seconds / 1e9, at_least=25)
    [seconds] = best_seconds(x.map_blocks(put, chunks=(1,), meta=source[:0]).compute)
    report.figure("only stored, with no GPU: GB/s", source.nbytes / seconds / 1e9)


if __name__ == "__main__":
    report.main(throughput)
