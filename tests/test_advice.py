"""Each cure that is offered does what it says."""

import re

import numpy as np
import pytest
from support import cover_2d, matmul

import gpulab as gl
from gpulab.backends.cuda import toolchain

CURE = re.compile(r"((?:\w+=\d+,? ?)+): (spills|occupancy) go\w* from ([\d,]+)\D+ to ([\d,]+)")


def gemm(tiles, dtype="float16", **hints):
    a, out = gl.asarray(np.zeros((4096, 4096)), dtype), gl.xp.zeros((4096, 4096), "f4")
    return matmul[cover_2d].bind(a, a, out, *tiles).replace(**hints)


def cures(found):
    for hints, figure, before, after in CURE.findall(" ".join(found.advice)):
        yield eval(f"dict({hints})"), figure, *(int(x.replace(",", "")) for x in (before, after))


@pytest.mark.parametrize(
    ("tiles", "hints", "steps"),
    [((128, 256, 64), {}, [{"num_worker_warps": 8}]),
     ((256, 256, 64), {}, [{"num_ctas": 2, "num_worker_warps": 8}]),
     ((64, 64, 32), {"occupancy": 2}, [{"occupancy": 3}])],
)  # fmt: skip
def test_following_the_advice(xp, tiles, hints, steps):
    call = gemm(tiles, **hints)
    for step in steps:
        found = gl.inspect(call, arch="sm_90")
        [(offered, figure, before, after)] = cures(found)
        assert offered == step
        call = call.replace(**offered)
        pair = found, gl.inspect(call, arch="sm_90")
        read = lambda r, spills=figure == "spills": (
            r.spill_bytes if spills else round(100 * r.occupancy)
        )
        assert (before, after) == tuple(map(read, pair))
        assert before != after
    if xp is not np:
        call()
        assert not call.args["out"].any()


def test_a_kernel_at_its_limit_gets_no_cure_and_every_limit_that_ties():
    found = gl.inspect(gemm((128, 256, 64), num_worker_warps=8))
    assert "=" not in "".join(found.advice)
    assert found.limiters == ("registers", "shared")
    assert re.search("limited by 168 registers.* and .* B of shared memory", found.advice[0])


def test_an_accumulator_that_no_block_can_hold():
    assert "no count of warps can hold it" in gl.inspect(gemm((256, 256, 64))).causes[0]
    assert "no count of warps" not in gl.inspect(gemm((128, 256, 64))).causes[0]


def test_tensor_memory_is_a_limit():
    found = gl.inspect(gemm((128, 256, 64), occupancy=2), arch="sm_100")
    assert (found.tensor_columns, found.blocks_per_sm) == (256, 2)
    assert "tensor memory" in found.limiters
    assert "256 of the 512 columns of tensor memory" in "".join(found.causes)


def test_warps_that_trade_no_registers_reserve_none():
    found = gl.inspect(gemm((64, 64, 32)), arch="sm_80")
    assert "setmaxnreg" not in found.ptx and found.registers > 48
    assert found.listings.registers_named > 0.9 * found.registers
    assert "reserved" not in "".join(found.advice)


def test_registers_that_are_only_reserved():
    found = gl.inspect(gemm((64, 64, 32)))
    used = int(re.search(r"uses about (\d+) of its 255 registers", found.advice[-1])[1])
    assert f"R{used - 1}" in found.sass
    assert f"R{used + 4}" not in found.sass


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_tiles_that_get_tensor_cores(dtype):
    said = gl.inspect(gemm((16, 16, 16), dtype)).advice[0]
    assert "tiles of (32, 16) and (16, 32)" in said
    assert ("astype(ct.tfloat32)" in said) == (dtype == "float32")
    assert "no tensor cores" not in "".join(gl.inspect(gemm((32, 32, 16))).causes)


CELL = """%%tile
from support import matmul
a, out = np.zeros((128, 256), "f2"), np.zeros((128, 256), "f4")
matmul.replace_hints(opt_level=3)[1, 1](a, np.zeros((256, 256), "f2"), out, 128, 256, 64)"""


def test_the_summary_does_not_wait_for_the_cures(shell, monkeypatch):
    shown_at_each_compile, assemble = [], toolchain.assemble

    def watched(*args, **options):
        shown_at_each_compile.append(shell._outcome.text)
        return assemble(*args, **options)

    monkeypatch.setattr(toolchain, "assemble", watched)
    outcome = shell.ok(CELL)
    own, *others = shown_at_each_compile
    assert not own
    assert others and all("Each thread spills" in text for text in others)
    assert outcome.html.count("num_worker_warps=8: spills go from") == 1
