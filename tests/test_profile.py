"""`gl.profile` on a GPU, and its refusals."""

import csv
import dataclasses
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import profiled
import pytest
from generated import generate
from ipython_shell import open_tab
from profiled import CALLS, normal
from support import define

import gpulab as gl
from gpulab import linalg
from gpulab.backends.cuda.watching import taking_turns
from gpulab.examples import softmax
from gpulab.runtime import devices
from gpulab.runtime.call import intercepted

gpu = pytest.mark.gpu


def by_number(profile):
    return {line.line: reasons for line, reasons in profile.stalls.items()}


def test_host_arrays_are_refused_with_the_way_to_a_profile(xp):
    x = np.ones((4, 64), "f4")
    words = (
        "needs an NVIDIA GPU, but" if devices.why_cpu() else "`x` is on the host. Use gl.asarray"
    )
    with pytest.raises(gl.DeviceError, match=words):
        gl.profile(softmax.bind(x, x.copy()))
    with pytest.raises(gl.LaunchError, match=r"gl.profile takes a Call, not a function"):
        gl.profile(lambda: None)


def test_a_recorded_profile_names_the_late_load():
    profile = profiled.recorded()
    assert [line.line for line in profile.lines][:3] == [13, 12, 15]
    first = {number: next(iter(reasons)) for number, reasons in by_number(profile).items()}
    assert first[12] == "waiting for the load on line 11"
    assert first[13] == "waiting for the load on line 12"
    assert first[15] == "waiting for other warps at the barrier on line 14"
    assert sum(profile.lines.values()) == pytest.approx(1)
    for line, share in profile.lines.items():
        assert sum(profile.stalls[line].values()) == pytest.approx(share)
    head, figures, hottest, why, *_ = repr(profile).splitlines()
    assert head.startswith("chase: ") and "H100" in head and "occupancy" in figures
    assert hottest.endswith("line 13: near[threadIdx.x] = farther * 0.5f;") and first[13] in why
    with pytest.raises(dataclasses.FrozenInstanceError):
        profile.samples = 0


def ncu_samples(names):
    """For each launch in turn, its samples by file and line."""
    kernels = "|".join(names)
    command = ["ncu", "--section=SourceCounters", "--clock-control=none", f"-k=regex:{kernels}"]
    command += ["--page=source", "--print-source=cuda,sass", "--csv"]
    with taking_turns():
        done = subprocess.run(
            [*command, sys.executable, profiled.__file__, *names], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
    found = {name: Counter() for name in names}
    for row in filter(None, csv.reader(done.stdout.splitlines())):
        if row[0] == "File Path":
            file = Path(row[1]).name
        elif row[0] == "Function Name":
            [name] = (name for name in names if row[1].startswith(name))
        elif row[0] == "Line No":
            column = row.index("# Samples")
        elif row[0].isdecimal() and row[column].isdecimal():
            found[name][file, int(row[0])] += int(row[column])
    return found


@gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="This needs Nsight Compute.")
def test_the_hottest_line_is_that_of_nsight_compute():
    names = ["softmax", "stencil", "histogram", "gemm", "chase"]
    with ThreadPoolExecutor() as pool:
        calls = [CALLS[name]() for name in names]
        list(pool.map(lambda call: gl.inspect(call).sass, calls))
    profiles, agreed = list(map(gl.profile, calls)), {}
    for profile, theirs in zip(profiles, ncu_samples(names).values(), strict=True):
        [(hottest, count)] = theirs.most_common(1)
        line, share = next(iter(profile.lines.items()))
        print(profile.kernel, line, f"{share:.3f}", hottest, f"{count / theirs.total():.3f}")
        agreed[profile.kernel] = (Path(line.file).name, line.line) == hottest
    assert agreed == dict.fromkeys(names, True)


@gpu
def test_a_softmax_waits_for_its_load_and_fills_the_memory_bus():
    call = softmax.bind(normal(16384, 4096), normal(16384, 4096))
    profile = gl.profile(call)
    assert next(iter(by_number(profile)[14])) == "waiting for the load on line 12"
    assert 0.5 < profile.occupancy / gl.inspect(call).occupancy <= 1
    assert profile.gb_per_s == pytest.approx(gl.bench(call).gb_per_s, rel=0.5)
    assert profile.tensor_cores < 0.05


@gpu
def test_a_gemm_waits_for_its_bulk_loads_and_its_product():
    profile = gl.profile(CALLS["gemm"]())
    [n] = (line.line for line in profile.lines if "ct.mma" in line.text)
    waits = [
        f"the load on line {n - 2}",
        f"the load on line {n - 1}",
        f"the matrix product on line {n}",
    ]
    reasons = {words.partition(" (called on")[0] for words in by_number(profile)[n]}
    assert {f"waiting for {each}" for each in waits} <= reasons
    assert profile.tensor_cores > 0.5


@gpu
@pytest.mark.parametrize("seed", range(8))
def test_a_generated_kernel_is_profiled_by_its_own_lines(seed):
    space = define(generate(seed).source)
    profile = gl.profile(space["kernel"][space["grid"]].bind(*space["arguments"]))
    assert sum(profile.lines.values()) == pytest.approx(1) and profile.samples
    assert {line.file for line in profile.lines} == {space["kernel"].function.__code__.co_filename}


@gpu
def test_a_very_short_kernel_gets_enough_samples():
    profile = gl.profile(softmax.bind(normal(1, 256), normal(1, 256)))
    assert profile.samples >= 2000 and profile.launches > 1
    assert "waiting for the load on line 12" in by_number(profile)[14]


@gpu
def test_arrays_stay_as_they_were_and_each_launch_gets_the_same_inputs():
    source = """extern __shared__ float room[];
        __global__ void once(int* x) {
          room[20000] = x[0];
          if (room[20000] == 7) x[0] = 8;
          else for (int i = 0; i < 99999; ++i) __nanosleep(20);
        }"""
    x = gl.xp.full(2, 7, "int32")
    profile = gl.profile(gl.CudaModule(source)["once"][1, 1, 100_000].bind(x))
    assert x.tolist() == [7, 7]
    assert "sleeping" not in {words for reasons in profile.stalls.values() for words in reasons}


@gpu
def test_what_cant_be_repeated_is_refused():
    x = normal(4, 64)
    module = gl.CudaModule("__global__ void poke(void* p) { *(float*)p = 1; }")
    with pytest.raises(gl.LaunchError, match="isn't repeated on copies"):
        gl.profile(module["poke"][1, 1].bind(x.data.ptr))
    with pytest.raises(gl.LaunchError, match="has no blocks"):
        gl.profile(softmax.softmax[0].bind(x, x.copy(), N=64))
    call = softmax.bind(x, x.copy())
    with gl.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(gl.LaunchError, match="a CUDA graph can't capture it"):
            gl.profile(call)
        stream.end_capture()


@gpu
@pytest.mark.parametrize(("n", "file"), [(16, "small.cu"), (256, "large.cu")])
def test_a_call_of_linalg_shows_the_lines_of_its_kernel(n, file):
    calls, a = [], gl.xp.tile(gl.xp.eye(n, dtype="f4"), (64, 1, 1))
    with intercepted(lambda call, proceed: (calls.append(call), proceed())):
        linalg.cholesky(a)
    profile = gl.profile(calls[0])
    assert {line.file for line in profile.lines} == {file} and len(profile.lines) > 5


@gpu
def test_a_function_of_relocatable_code_counts_at_its_call():
    call = gl.CudaModule(profiled.CUDA, options=["-rdc=true"])["summed"][4096, 256]
    profile = gl.profile(call.bind(normal(2**20, dtype="float64") ** 2))
    assert by_number(profile)[20]["in a function that it calls"] > 0.5


BESIDE_PYTORCH = """
import torch
import gpulab as gl
from gpulab.examples import softmax

x = torch.ones(2048, 1024, device="cuda")
call = softmax.bind(x, torch.zeros_like(x))

def ours():
    profile = gl.profile(call)
    assert profile.samples > 10_000, profile.method
    assert profile.occupancy, "the counters were not read"
    assert not call.args["out"].any()

def theirs(inside=lambda: None):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        x.sin()
        inside()
        x.cos()
        torch.cuda.synchronize()
    names = " ".join(event.name for event in trace.events())
    assert "sin_kernel" in names and "cos_kernel" in names

ours(), theirs(), theirs(ours), ours()
"""


@gpu
def test_it_lives_before_after_and_inside_pytorchs_profiler():
    pytest.importorskip("torch")
    done = subprocess.run([sys.executable, "-c", BESIDE_PYTORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@gpu
def test_another_thread_may_launch_meanwhile_and_a_fault_harms_nothing():
    module = gl.CudaModule(profiled.CUDA)
    wild, y = gl.xp.full(256, 2**30, "int32"), gl.xp.zeros(256, "float32")
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(gl.profile, CALLS["chase"]())
        while not made.done():
            y += 1
    assert made.result().stray_samples == 0 and next(iter(made.result().lines)).line == 13
    with pytest.raises(gl.LaunchError, match=r"used a bad address.*Your arrays are unchanged"):
        gl.profile(module["chase"][1, 256].bind(wild, y))
    assert float(y[0]) > 1


CELL = """
from gpulab.examples import softmax
x = gl.xp.ones((512, 1024), "f4")
softmax.bind(x, 0 * x)()"""


@gpu
def test_the_code_tab_has_the_heat_or_says_why_not(shell, monkeypatch):
    view = open_tab(shell.ok(f"%%tile{CELL}").panels[0], "Code")
    assert (view.figures["title"], view.listed) == ("Measured", "SASS")
    assert "waiting for the load on line 12" in view.saved_form()
    view = open_tab(shell.ok(f"%%tile --arch sm_80{CELL}").panels[0], "Code")
    assert "The code is for sm_80" in view.figures["note"]
    monkeypatch.setenv("GPULAB_SNAPSHOT_MB", "1")
    view = open_tab(shell.ok(f"%%tile{CELL}").panels[0], "Code")
    assert view.figures["title"] == "Counts, not times" and "capped" in view.figures["note"]


@gpu
def test_a_cuda_cell_is_profiled_by_its_own_lines(shell):
    shell.ok(f"%%cuda lib\n{profiled.CUDA}")
    shell.ns.update(gl=gl, arrays=(profiled.integers(2**24, 2**24), normal(2**24)))
    outcome = shell.ok("found = gl.profile(lib['chase'][2**16, 256].bind(*arrays))\ndisplay(found)")
    assert next(iter(by_number(shell.ns["found"])[14])) == "waiting for the load on line 13"
    assert "line 14: near[threadIdx.x]" in outcome.text
