import dataclasses

import cuda.tile as ct
import numpy as np
import pytest
from cases import kernels
from support import add_call, define, marked_lines, matmul_call, normal

import gpulab as gl
from gpulab.backends.cuda import driver
from gpulab.backends.cuda.architectures import ARCHITECTURES
from gpulab.backends.cuda.tiles import binary_of
from gpulab.examples import attention, histogram, layer_norm, softmax, stencil
from gpulab.measure.occupancy import block_limits


def advice(call, **options):
    return "\n".join(gl.inspect(call, **options).advice)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_real_figures_for_each_architecture(arch):
    found = gl.inspect(add_call(), arch=arch)
    assert found.arch == arch
    assert f".target {arch}" in found.ptx
    assert f".reqntid {found.threads}" in found.ptx
    assert 4 <= found.registers <= 64
    assert (found.shared_bytes, found.spill_bytes) == (0, 0)
    assert found.occupancy == found.blocks_per_sm * found.threads / 32 / ARCHITECTURES[arch].warps


def test_the_result_is_frozen_and_prints():
    found = gl.inspect(add_call())
    assert found.arch == "sm_90"
    assert "addf" in found.tile_ir
    assert "FADD" in found.sass
    assert f"{found.registers} registers" in repr(found)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.registers = 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_shared_memory_is_what_the_ptx_declares(arch):
    found = gl.inspect(matmul_call(256, 256, 256), arch=arch)
    assert f"[{found.shared_bytes}];" in found.ptx


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "limiter", "blocks"),
    [(128, 32, 0, "threads", 16), (32, 16, 0, "blocks", 32), (256, 65, 0, "registers", 3),
     (96, 168, 0, "registers", 4), (128, 32, 115_712, "shared", 2), (128, 32, 115_713, "shared", 1)],
)  # fmt: skip
def test_blocks_for_each_sm(threads, registers, shared, limiter, blocks):
    limits = block_limits(ARCHITECTURES["sm_90"], threads, registers, shared)
    assert min(limits.values()) == limits[limiter] == blocks


def test_the_spilling_gemm_gets_the_advice_that_cures_it(xp):
    call = matmul_call(256, 256, 256, (128, 256, 64))
    assert gl.inspect(call, arch="sm_90").spill_bytes > 500
    assert "num_worker_warps=8" in advice(call, arch="sm_90")
    cured = gl.inspect(call.replace(num_worker_warps=8), arch="sm_90")
    assert cured.spill_bytes == 0
    assert "spill" not in "".join(cured.advice)
    assert cured.limiter in "".join(cured.advice)


def test_a_matmul_with_no_tensor_cores():
    assert "got no tensor cores. They don't take float32" in advice(
        matmul_call(64, 64, 64, dtype="f4")
    )
    assert "no tensor cores" not in advice(matmul_call(64, 64, 64))


def test_a_grid_too_small_for_the_card():
    assert "4 blocks and the H100 has 132 SMs" in advice(add_call())
    assert "grid" not in advice(add_call(256 * 132))


def doubled(t):
    return ct.sqrt(t)  # <-


@gl.kernel
def with_a_helper(x):
    t = ct.load(x, (0,), (128,))
    for _ in range(x.shape[0]):
        t = doubled(t)  # <-
    ct.store(x, (0,), t)


@pytest.mark.parametrize(
    ("language", "word"), [("tile_ir", "sqrt"), ("ptx", "sqrt"), ("sass", "MUFU.RSQ")]
)
def test_listings_are_linked_to_source_lines(language, word):
    listing = getattr(gl.inspect(with_a_helper[1].bind(np.ones(128, "f4"))).listings, language)
    origins = next(
        o for text, o in zip(listing.lines, listing.origins, strict=True) if word in text
    )
    assert [place.line for place in origins] == [
        *marked_lines(doubled),
        *marked_lines(with_a_helper),
    ]


def test_names_outside_ascii(xp):
    space = define("""
        def größer(é):
            return é + 1
        @gl.kernel
        def ядро(σ):
            ct.store(σ, (0,), größer(ct.load(σ, (0,), (4,))))
    """)
    call = space["ядро"][1].bind(xp.zeros(4, "f4"))
    call()
    assert call.args["σ"].tolist() == [1] * 4
    assert "FADD" in gl.inspect(call).sass


def test_what_cant_be_inspected():
    with pytest.raises(gl.CompileError, match=r"Unknown architecture 'sm_75'\. Use one of sm_80"):
        gl.inspect(add_call(), arch="sm_75")
    with pytest.raises(gl.CompileError, match="float8_e4m3fn is not supported on sm_80"):
        gl.inspect(matmul_call(64, 64, 64, dtype="float8_e4m3fn"), arch="sm_80")
    with pytest.raises(gl.LaunchError, match=r"takes a Call.*\.bind"):
        gl.inspect(with_a_helper)


def varied_calls():
    x, row = gl.asarray(normal(64, 4096)), gl.asarray(normal(4096))
    q, counts = gl.asarray(normal(2, 256, 64), "bfloat16"), gl.xp.zeros((2, 16), "i4")
    yield add_call()
    yield add_call(2**16, 2**14)
    yield softmax.bind(x, x.copy())
    yield gl.kernel(kernels.softmax)[64].bind(x, x.copy(), 4096)
    yield layer_norm.bind(x, row, row, x.copy())
    yield stencil.bind(x, x[2:, 2:].copy())
    yield histogram.bind(counts[0].copy(), counts)
    yield attention.bind(q, q.copy(), q.copy(), q.copy())
    yield matmul_call(256, 256, 256, (32, 32, 32), "f4")
    yield matmul_call(256, 256, 256, (128, 128, 64)).replace(occupancy=2)
    yield matmul_call(256, 256, 256, (128, 256, 64))


@pytest.mark.gpu
def test_figures_equal_the_drivers():
    cuda, checked = driver.api(), driver.checked
    for call in varied_calls():
        call()
        found, build = gl.inspect(call), call.kernel.build()
        module = checked(cuda.cuModuleLoadData(binary_of(call, found.arch).cubin))
        function = checked(cuda.cuModuleGetFunction(module, build.symbol.encode()))
        names = ("NUM_REGS", "SHARED_SIZE_BYTES", "LOCAL_SIZE_BYTES")
        attributes = [
            getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}") for name in names
        ]
        theirs = [checked(cuda.cuFuncGetAttribute(attribute, function)) for attribute in attributes]
        theirs.append(
            checked(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, found.threads, 0))
        )
        assert [
            found.registers,
            found.shared_bytes,
            found.spill_bytes,
            found.blocks_per_sm,
        ] == theirs, call
