"""What gpulab assumes of cuTile. An upgrade that moves any of it fails here."""

import inspect
import re
from pathlib import Path
from typing import Annotated

import cuda.tile as ct
import numpy as np
import pytest
from cuda.tile._bytecode import encodings
from support import add_call

import gpulab as gl
from gpulab import tileir
from gpulab.frontend import cutile
from gpulab.tileir.container import Container
from gpulab.tileir.table import OPS, REFUSED


def their_ops():
    for name, function in vars(encodings).items():
        if re.fullmatch(r"encode_\w+Op", name):
            opcode = int(re.search(r"encode_varint\((\d+),", inspect.getsource(function))[1])
            yield opcode, name


def test_our_op_table_is_cutiles():
    names = {info.opcode: name for name, info in OPS.items()}
    names |= {code: name for code, (name, _) in REFUSED.items()}
    ours = {code: name.replace("_", "") for code, name in names.items()}
    assert ours == {code: name[len("encode_") : -len("Op")].lower() for code, name in their_ops()}


def test_no_op_that_cutile_emits_is_refused_as_unused():
    root = Path(ct.__file__).parent
    # _mutex.py serves only version 13.1 of the bytecode.
    files = (f for f in root.rglob("*.py") if f.name not in ("encodings.py", "_mutex.py"))
    emitted = set(re.findall(r"encode_\w+Op", "".join(file.read_text() for file in files)))
    unused = {name for code, name in their_ops() if "emit" in REFUSED.get(code, ("", ""))[1]}
    assert unused
    assert not unused & emitted


def test_an_unknown_version_and_an_op_for_several_gpus_are_refused_by_name():
    call = add_call()
    bytecode = call.kernel.build().bytecode(call.binding)
    with pytest.raises(gl.CompileError, match=r"version 14\.2 is unknown"):
        tileir.read_program(bytecode[:8] + bytes([14, 2]) + bytecode[10:])
    body = Container(bytecode).functions().data
    first_op = bytecode.index(body) + body.index(bytes([68]))  # make_token
    with pytest.raises(gl.CompileError, match=r"multimem_store_view_tko.*several GPUs"):
        tileir.read_program(bytecode[:first_op] + bytes([125]) + bytecode[first_op + 1 :])
    with pytest.raises(gl.CompileError, match="not Tile IR"):
        tileir.read_program(b"\x7fELF" + bytes(40))


def test_a_kernel_gives_back_its_function_hints_and_annotations():
    def function(
        a: ct.IndexedWithInt64,
        n: ct.ScalarInt64,
        pair: tuple[int, ct.Constant[int]],
        items: Annotated[list, ct.ListAnnotation(element=ct.IndexedWithInt64)],
    ):
        pass

    kernel = ct.kernel(function, occupancy=2, num_ctas=ct.ByTarget(sm_90=2, default=4))
    hints = cutile.hints_of(kernel)
    a, n, pair, items = cutile.annotations_of(kernel)
    assert cutile.function_of(kernel) is function
    assert hints.keys() == {"occupancy", "num_ctas"}
    assert [cutile.for_target(hints["num_ctas"], arch) for arch in ("sm_90", "sm_80")] == [2, 4]
    assert cutile.by_target_keywords(hints["num_ctas"]) == {"sm_90": 2, "default": 4}
    assert a.array.index_dtype == items.array.index_dtype == ct.int64
    assert n.wide
    assert [pair.item(i).constant for i in range(2)] == [False, True]
    assert cutile.unwrapped(ct.function(function)) is function


def test_only_one_module_touches_private_names():
    private = re.compile(
        r"cuda\.tile\._|\bct\._(?!_)|\._pyfunc|\._annotated_function|\._compiler_options"
    )
    files = Path(gl.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["cutile.py"]


@gl.kernel
def takes_anything(x, items, pair, n, flag, scale, C: ct.Constant[int]):
    pass


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_we_assume_of_arguments_what_cutile_does(dtype):
    def fresh():
        return gl.xp.zeros((64, 48), dtype)

    convention = ct.compilation.CallingConvention.cutile_python_v3()
    views = [
        np.s_[:],
        np.s_[1:],
        np.s_[:, 1:],
        np.s_[:, ::2],
        np.s_[3],
        np.s_[:1],
        np.s_[:, :1],
        np.s_[:33, :17],
    ]
    arrays = [fresh()[view] for view in views] + [fresh().T, fresh().reshape(2, 2, 2, 2, 4, 48)]
    arrays += [fresh()[None, None, None, None], fresh()[:, :1].copy(), fresh()[0, :1]]
    differences = []
    for x in [*arrays, gl.xp.broadcast_to(fresh()[0], (4, 48)), gl.xp.zeros((), dtype)]:
        call = takes_anything[1].bind(x, [fresh(), fresh()[1:]], (fresh(), 2), 3, True, 0.5, 7)
        theirs = ct.compilation.KernelSignature.from_kernel_args(
            takes_anything, call.values, convention
        )
        for pair in zip(call.binding.constraints, theirs.parameters, strict=True):
            ours, others = (vars(getattr(each, "element", each)) for each in pair)
            differences += [
                (x.shape, x.strides, k, v, others[k]) for k, v in ours.items() if v != others[k]
            ]
    assert not differences, "\n".join(map(str, differences))


@pytest.mark.gpu
@pytest.mark.parametrize("hints", [{}, {"num_ctas": 2}, {"occupancy": 2, "num_worker_warps": 8}])
@pytest.mark.parametrize("early", [False, True])
def test_we_pass_arguments_as_cutile_does(hints, early):
    def function(out, x: ct.IndexedWithInt64, items, pair, n: ct.ScalarInt64, flag, scale):
        ct.grid_dependency_control_wait()
        place = ct.bid(0), ct.bid(1), ct.bid(2)
        tile = ct.load(x, place, (1, 2, 64)) * scale + pair[1] + ct.load(pair[0], (0,), (64,))
        for i in range(len(items)):
            tile += ct.load(items[i], (0,), (64,)) * ct.num_blocks(1)
        ct.store(out, place, tile + ct.astype(n >> 40, ct.float32) if flag else tile)

    xp, stream = gl.xp, gl.xp.cuda.get_current_stream()
    x, rows = xp.random.rand(2, 6, 512, dtype="f4")[:, :, ::2], xp.random.rand(3, 64, dtype="f4")
    for flag in (False, True):
        given = x, [rows[0], rows[1]], (rows[2], -7), -(3 << 40), flag, 0.25
        ours, theirs = xp.zeros((2, 2, 6, 256), "f4")
        kernel, options = ct.kernel(function, **hints), {"programmatic_dependent_launch": early}
        gl.launch(stream, (2, 3, 4), kernel, (ours, *given), **options)
        ct.launch(stream, (2, 3, 4), kernel, (theirs, *given), **options)
        assert ours.all() and (ours == theirs).all()


def test_what_static_eval_can_take_and_when_it_is_in_a_fold():
    seen = []

    def look(value):
        known = cutile.evaluable(value)
        ct.static_eval(seen.append((known is not None, cutile.compiles_a_fold())))
        return value

    @gl.kernel
    def kernel(x):
        tile = look(look(x.tiled_view((4,))).load((0,)))
        ct.store(x, (0,), ct.reduce(tile, 0, lambda a, b: look(a) + b, 0))

    kernel[1](np.ones(4, "f4"))
    assert seen == [(False, False), (True, False), (True, True)]
