"""gl.from_zarr and gl.to_zarr beside TensorStore and zarr-python, on stores in RAM. Needs a GPU.

Rates are in GB/s of decoded float32. The peers only read, or read and write: they run no kernel.
"""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import report
import tensorstore
import zarr
from chunks import best_seconds, celsius

import gpulab as gl

SHAPE, CHUNK, SHARD = (1024, 1024, 1024), (1, 512, 512), (16, 1024, 1024)
QUARTER = slice(SHAPE[0] // 4)
GIGABYTES = 4e-9 * np.prod(SHAPE)


def field(shape):
    """Temperatures that wander, with the digits that a sensor gives."""
    steps = gl.xp.random.default_rng(0).standard_normal(shape, "f4")
    return gl.to_numpy((288 + 0.2 * steps.cumsum(-1)).round(2))


@contextmanager
def in_ram():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def by_tensorstore(path, driver="zarr3"):
    spec = {"driver": driver, "kvstore": f"file://{path}", "context": {"file_io_sync": False}}
    return tensorstore.open(spec).result()


def empty(path, shape=SHAPE, **options):
    shutil.rmtree(path, ignore_errors=True)
    options = options or {"chunks": CHUNK, "shards": SHARD}
    return zarr.create_array(path, shape=shape, dtype="f4", **options)


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def in_celsius(x, out):
    celsius[-(-x.size // 1024)](x.ravel(), out.ravel())


def sharded():
    """4 GiB in a sharded Zstd store, with chunks of 1 MiB; zarr-python gets a quarter"""
    values = field(SHAPE)
    with in_ram() as folder:
        source, ours, theirs = (folder / name for name in ("source", "ours", "theirs"))
        empty(source)
        by_tensorstore(source).write(values).result()
        assert gl.explain_zarr(source)[""].decoder == "gpu"

        def reduce():
            return float(gl.from_zarr(source).max().compute())

        def convert():
            result = gl.map_chunks(in_celsius, gl.from_zarr(source))
            gl.to_zarr(result, ours, chunks=CHUNK, shards=SHARD, progress=False)

        def read():
            return by_tensorstore(source).read().result()

        def clear():
            shutil.rmtree(ours, ignore_errors=True)
            empty(theirs)

        def compare(name, jobs, python):
            mine, *peers = best_seconds(*jobs, turns=2, before=clear)
            [slow] = best_seconds(python, turns=1, before=clear)
            rates = (GIGABYTES / seconds for seconds in (mine, min(peers), 4 * slow))
            detail = "{:.1f} GB/s; TensorStore {:.1f}, zarr-python {:.2f}".format(*rates)
            report.figure(f"{name}, over TensorStore", min(peers) / mine, detail, at_least=2)

        def copy_by_zarr():
            zarr.open_array(theirs)[QUARTER] = zarr.open_array(source)[QUARTER]

        for name, job in ("read and reduce", reduce), ("Zarr to kernel to Zarr", convert):
            [first] = best_seconds(job, turns=1)
            report.figure(f"{name}, the first time: GB/s", GIGABYTES / first)
        assert reduce() == values.max()
        assert np.array_equal(by_tensorstore(ours).read().result(), values - np.float32(273.15))
        ratios = (values.nbytes / stored_bytes(path) for path in (source, ours))
        report.figure("the source's compression", next(ratios), f"the result's {next(ratios):.2f}")
        compare("read and reduce", (reduce, read), lambda: zarr.open_array(source)[QUARTER])
        whole = lambda: by_tensorstore(theirs).write(read()).result()
        streamed = lambda: by_tensorstore(theirs).write(by_tensorstore(source)).result()
        compare("Zarr to kernel to Zarr", (convert, whole, streamed), copy_by_zarr)


def codecs():
    """2 GiB with no shards, read and reduced: GB/s when the GPU decodes, and when the host does"""
    import numcodecs

    from gpulab.chunks.codecs import on_cuda

    on_cuda.MAX_STREAM_BYTES.clear()  # to see both sides of those limits
    values = field((512, 1024, 1024))
    cases = [("Zstd", numcodecs.Zstd(), mib) for mib in (0.25, 1, 4, 8)]
    cases += [("LZ4", numcodecs.LZ4(), mib) for mib in (1, 8)]
    cases += [(f"Blosc {name}", numcodecs.Blosc(name), 16) for name in ("lz4", "zstd")]
    with in_ram() as folder:
        for name, codec, mib in cases:
            chunks = (max(int(mib / 4), 1), min(int(256 * mib), 1024), 1024)
            target = empty(
                folder / "x", values.shape, chunks=chunks, compressors=codec, zarr_format=2
            )
            da.from_array(values, SHARD, name=False).store(target, lock=False)
            lazy = (gl.from_zarr(target, decoder=who).max() for who in ("auto", "host"))
            times = best_seconds(*(each.compute for each in lazy), turns=2)
            gpu, host = (values.nbytes / seconds / 1e9 for seconds in times)
            report.figure(f"{name}, {mib} MiB", gpu, f"the host {host:.1f}")


def grids():
    """Kernels on 1 GiB that is on the GPU already: GB/s of the source"""
    from gpulab.examples.median import median

    values = gl.asarray(field((256, 1024, 1024)))
    x = da.from_array(values, (-1, 128, -1), name=False, asarray=False)
    i, j = np.mgrid[-512:512, -512:512]
    turned = gl.remap(
        x.rechunk((32, -1, -1)).persist(), 512 + 0.6 * i + 0.3 * j, 512 + 0.6 * j - 0.3 * i
    )
    jobs = {
        "gl.remap, turned and enlarged": turned,
        "the median of 256 steps": median(x, 0),
    }
    for name, lazy in jobs.items():
        [seconds] = best_seconds(lambda: (lazy.persist(), gl.xp.cuda.Device().synchronize()))  # noqa: B023
        report.figure(name, values.nbytes / seconds / 1e9)


if __name__ == "__main__":
    report.main(sharded, codecs, grids)
