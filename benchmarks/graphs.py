"""The graph engines beside a CUDA graph with a node for each task, and beside Dask. Needs a GPU."""

import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import cuda.tile as ct
import dask
import numpy as np
import report
from IPython.core.interactiveshell import InteractiveShell

import gpulab as gl
from gpulab.backends.cuda import gpus
from gpulab.backends.cuda.cuda_graphs import CudaGraph
from gpulab.backends.cuda.functions import Function, Node, format_of
from gpulab.graphs.functions.engines import tables
from gpulab.notebook.views.graph import show_trace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import graph_shapes as shapes


def once_us(job):
    start = time.perf_counter()
    job()
    return (time.perf_counter() - start) * 1e6


def wall_us(job, seconds=0.2, runs=None):
    """The median by the host's clock, after one run to warm up."""
    job()
    count = runs or int(np.clip(seconds * 1e6 / once_us(job), 3, 500))
    return statistics.median(once_us(job) for _ in range(count))


def synchronized(job):
    def run():
        job()
        gl.xp.cuda.Device().synchronize()

    return run


def device_us(plan):
    engines = plan.engines
    return gl.bench(partial(engines.persistent.launch, engines.program.defaults, 1)).median_us


def node_for_each_task_us(plan):
    """The device time of a CUDA graph of the same tasks, after a check of its answer."""
    program, dag = plan.engines.program, plan.dag
    source = Path(__file__).with_name("one_task.cu").read_text()
    macros = {"NARROW": 0, "TRACED": 0}
    image = tables.build(program, gpus.gpu(0).arch, source, macros)
    kernel, values = image.function("run", 0), gl.xp.zeros(program.slot_count, "i8")
    values[: program.first_result].set(np.concatenate([program.constants, program.defaults]))

    def step(task):
        numbers = np.int32(program.op_numbers[task] + 1), program.writes[task], program.reads[task]
        words = [values.data.ptr, *(number.tobytes() for number in numbers)]
        return [Node(Function(kernel, [*map(format_of, words)]), (1,), words)]

    waits = [part.tolist() for part in np.split(dag.sources, dag.starts[1:-1])]
    graph = CudaGraph(list(map(step, range(len(dag)))), waits)
    elapsed = gl.bench(partial(graph.launch, 0)).median_us
    assert values.get()[plan.engines.wiring.outputs].view("f8").tolist() == plan.run()
    return elapsed


def compare(name, tasks, keys, *, speedup=None, rate=None):
    graph, answers = gl.Graph(tasks), []
    gpu, cpu = (graph.compile(keys, inputs=["x"], engine=each) for each in ("persistent", "cpu"))
    dask_us = once_us(lambda: answers.extend(dask.get(tasks, keys)))
    np.testing.assert_allclose(gpu.run(), answers, rtol=1e-9)
    ours, nodes, count = device_us(gpu), node_for_each_task_us(gpu), len(gpu.dag)
    print(f"  {name}: {gpu.dag}. {gpu.reason} auto picks {graph.compile(keys).engine}.")
    detail = f"{ours:,.1f} against {nodes:,.0f} µs of device time"
    report.figure(f"{name}: times the CUDA graph's speed", nodes / ours, detail, at_least=speedup)
    detail = f"{1e3 * ours / count:.3g} ns a task"
    report.figure(f"{name}: 1e9 tasks a second", count / ours / 1e3, detail, at_least=rate)
    whole = wall_us(partial(gpu.run, {"x": 1.5}))
    detail = f"cpu engine {wall_us(partial(cpu.run, {'x': 1.5})):,.1f} µs, Dask {dask_us:,.0f} µs"
    report.figure(f"{name}: the whole plan.run(), µs", whole, detail)


def engines():
    """The persistent engine and its peers"""
    compare("chain", *shapes.chain(10_000), speedup=10)
    compare("wide", *shapes.layers(8192, 8), speedup=100, rate=1)
    compare("irregular", *shapes.irregular(30_000, 3000))


def crossing():
    """The whole plan.run() of 64 layers: the cpu engine's time over the persistent engine's"""
    first = None
    for width in (16, 32, 64, 128, 256, 512, 1024, 2048):
        graph = gl.Graph(shapes.layers(width, 64)[0])
        gpu, cpu = (
            wall_us(graph.compile("total", engine=each).run) for each in ("persistent", "cpu")
        )
        detail = f"{cpu:.1f} against {gpu:.1f} µs; auto picks {graph.compile('total').engine}"
        report.figure(f"width {width}", cpu / gpu, detail)
        first = (first or width) if gpu < cpu else None
    print(f"  The GPU is ahead from a width of {first}.")


def batches():
    """plan.map and plan.iterate"""
    tasks, keys = shapes.wavefront(5)
    plan, x = gl.Graph(tasks).compile(keys[0], inputs=["x"]), gl.xp.linspace(0, 1, 2**25)
    ours = gl.bench(lambda: plan.map({"x": x})).median_us
    arrays = gl.bench(lambda: dask.get(tasks | {"x": x}, keys[0])).median_us
    copy, on_host = gl.bench(x.copy).median_us, x.get()
    cpu = wall_us(lambda: plan.map({"x": on_host}))
    detail = f"a copy {copy:,.0f}, Dask over CuPy {arrays:,.0f}, cpu engine {cpu:,.0f}"
    report.figure("map of 25 tasks over 2^25 floats, µs", ours, detail)
    for width, depth in ((1000, 50), (250, 200), (10_000, 5)):
        tasks, keys, feed = shapes.circuit(width, depth)
        graph, steps = gl.Graph(tasks), 2000
        gpu, cpu = (graph.compile(keys, inputs=feed, engine=each) for each in ("persistent", "cpu"))
        jobs = [partial(plan.iterate, steps, feed=feed) for plan in (gpu, cpu)]
        assert jobs[0]()[0].tolist() == jobs[1]()[0].tolist()
        ours, theirs = (once_us(job) / steps for job in jobs)
        detail = f"cpu engine {theirs:.1f}: {theirs / ours:.1f}×"
        report.figure(f"iterate {depth} layers of {width} gates, µs a step", ours, detail)


@gl.kernel
def relax(x, turns):
    tile = ct.load(x, (ct.bid(0),), (128,))
    for _ in range(turns):
        tile = tile * 0.999 + 0.001
    ct.store(x, (ct.bid(0),), tile)


def launches(chains, length, turns):
    arrays = [gl.xp.zeros(1024, "f4") for _ in range(chains)]

    def launch():
        for x in arrays * length:
            relax[8](x, turns)

    with gl.Graph.record() as graph:
        launch()
    return launch, graph.compile()


def replay():
    """100 small kernels, until the GPU has finished: launched, over replayed"""
    for chains in (1, 10):
        launch, plan = launches(chains, 100 // chains, 1)
        theirs, ours = (wall_us(synchronized(job)) for job in (launch, plan.run))
        detail = f"{theirs:,.0f} against {ours:,.0f} µs"
        report.figure(f"{chains} independent chains", theirs / ours, detail, at_least=5)


def notebook():
    """From here on views are built and fed as in a notebook. Only the browser is missing."""
    InteractiveShell.instance().display_pub.publish = lambda *_, **__: None


def watching():
    """The cost of tracing and of watching, in %: from the first task to the last, over a plain run"""
    notebook()

    def busy(engine, width, depth, turns):
        tasks, keys = shapes.busy(width, depth, turns)
        return gl.Graph(tasks).compile(keys, engine=engine)

    plans = {
        "persistent": busy("persistent", 2, 30_000, 100),
        "cuda-graph": launches(1, 10_000, 4300)[1],
        "cpu": busy("cpu", 2, 15_000, 4000),
    }
    for name, plan in plans.items():
        plain = wall_us(synchronized(plan.run), runs=2)
        for what, option in (("tracing", "trace"), ("watching", "live")):
            whole = wall_us(partial(plan.run, **{option: True}), runs=5)
            span, task = plan.trace.span_ns / 1e3, np.median(plan.trace.durations_ns) / 1e3
            detail = f"tasks of {task:.1f} µs; the whole call {whole / 1e3:.0f} against {plain / 1e3:.0f} ms"
            report.figure(f"{name}: {what}", 100 * (span / plain - 1), detail, at_most=10)


def drawing():
    """The kernel's part of a first drawing: the layout, the scenes and the picture"""
    notebook()
    for count, limit in ((100_000, 3), (1_000_000, None)):
        plan = gl.Graph(shapes.irregular(count, 3000)[0]).compile("total")
        plan.run(trace=True)
        report.figure(
            f"{count:,} tasks, s", once_us(partial(show_trace, plan.trace)) / 1e6, at_most=limit
        )


def build(count, with_dask):
    """Runs in a process of its own, so that the peak of memory is this graph's."""
    # Compiling the functions takes the same time at any size, and would flatter the ratio.
    gl.Graph(shapes.irregular(100_000, 3000)[0]).compile("total")
    tasks, keys = shapes.irregular(count, 3000)
    ours = once_us(lambda: gl.Graph(tasks).compile(keys))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(ours / 1e6, peak / 1e9, once_us(lambda: dask.get(tasks, keys)) / 1e6 if with_dask else 0)


def building():
    """Building a plan of an irregular graph"""

    def measured(count, with_dask):
        command = [sys.executable, "-c", f"import graphs; graphs.build({count}, {with_dask})"]
        return map(float, subprocess.check_output(command, cwd=Path(__file__).parent).split())

    small, _, _ = measured(100_000, False)
    large, peak, dask_s = measured(1_000_000, True)
    detail = f"{large:.2f} against {small:.2f} s"
    report.figure("a million tasks over 100,000", large / small, detail, at_most=15)
    report.figure("peak GB, with the graph's dict", peak, at_most=2)
    report.figure("a million tasks over one dask.get", large / dask_s, f"{dask_s:.1f} s", at_most=1)


if __name__ == "__main__":
    report.main(
        engines, crossing, batches, replay, watching, drawing, building,
        needs_gpu=not {"drawing", "building"}.issuperset(sys.argv[1:] or ["all"]),
    )  # fmt: skip
