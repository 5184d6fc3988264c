"""The reader, the table of ops, and building and rewriting programs."""

import ast
from pathlib import Path

import cuda.tile as ct
import numpy as np
import pytest
from support import add_call

import gpulab as gl
from gpulab.backends.cpu.lowering import FIXED_SLOTS
from gpulab.backends.cpu.ops import PURE, floats
from gpulab.backends.cpu.plain import Plain
from gpulab.tileir import Kind, reader
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.table import OPS

PACKAGE = Path(gl.__file__).parent


def named(kinds):
    return {name for name, info in OPS.items() if info.kind in kinds}


def test_the_cpu_backend_has_every_op_of_the_table():
    pure = Kind.ELEMENTWISE | Kind.MOVE | Kind.REPACK | Kind.MATMUL | Kind.IOTA
    assert set(PURE) == named(pure)
    assert set(FIXED_SLOTS) == named(Kind.GRID)
    assert set(floats._EXACT) == {n for n in named(Kind.ARITHMETIC) if OPS[n].rounds == "once"}
    lowered = Kind.CONSTANT | Kind.GRID | Kind.CONTROL | Kind.EXIT | Kind.ADVICE
    unread = Kind.TOKEN | Kind.ARRAY | Kind.VIEW
    assert set(Plain.SPECIAL) == set(~(pure | lowered | unread | Kind.MEMORY | Kind.FOLD))
    assert {name for name, info in OPS.items() if info.moves} == named(Kind.MOVE)


def name_tests(source):
    """The lines that compare a name with an op's, or list ops other than as a table's keys."""

    def is_op(node):
        return isinstance(node, ast.Constant) and node.value in OPS

    nodes = list(ast.walk(ast.parse(source)))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    keys = [call.args[0] for call in calls if ast.unparse(call.func) == "dict.fromkeys"]
    for node in nodes:
        if isinstance(node, ast.Compare) and "name" in ast.unparse(node):
            if any(map(is_op, ast.walk(node))):
                yield node.lineno
        elif isinstance(node, ast.MatchValue) and is_op(node.value):
            yield node.lineno
        elif isinstance(node, ast.Tuple | ast.List | ast.Set) and node not in keys:
            ops = sum(map(is_op, node.elts))
            if ops > max(len(node.elts) / 2, 1):
                yield node.lineno


def test_only_tables_know_the_names_of_ops():
    assert sorted(name_tests('op.name == "for"\nLOOPS = ("for", "loop")')) == [1, 2]
    sources = {str(f.relative_to(PACKAGE)): f.read_text() for f in PACKAGE.rglob("*.py")}
    found = [
        f"{file}:{line}"
        for file, source in sources.items()
        if "gpulab.tileir" in source or ".program()" in source
        if not file.startswith("tileir/printer/")  # it spells each op, and cuTile's idioms
        for line in name_tests(source)
    ]
    assert not found


@gl.kernel(occupancy=2)
def advised(x, out, n):
    n = ct.assume_divisible_by(n, 16)
    ct.grid_dependency_control_wait()
    for i in range(0, n, 8):
        start = ct.assume_divisible_by(i, 4)
        part = ct.load(x.slice(0, start, n), 0, 8, latency=3, allow_tma=False)
        ct.store(out.slice(0, i, n), 0, part)
    ct.grid_dependency_control_launch_dependents()


def test_the_users_advice_to_the_compiler_is_kept_and_changes_no_result():
    x, out = np.arange(32, dtype=np.float32), np.zeros(32, np.float32)
    call = advised[1].bind(x, out, 32)
    program = call.program()
    ops = list(program.body.walk())
    [loop] = (op for op in ops if op.name == "for")
    assert [(op.inputs, op.attrs) for op in ops if op.name == "assume"] == [
        (program.body.parameters[-1:], {"divisor": 16}),
        (loop.regions[0].parameters[:1], {"divisor": 4}),
    ]
    names = [op.name for op in ops if op.name.endswith("_tko")]
    assert names == ["gdc_wait_tko", "load_view_tko", "store_view_tko", "gdc_launch_dependents_tko"]
    [hints] = (op.attrs["hints"] for op in ops if "hints" in op.attrs)
    assert hints == {"default": {"allow_tma": False, "latency": 3}}
    assert [each["occupancy"] for each in program.hints.values()] == [2]
    assert gl.check(call).ok
    assert gl.bench(call).bytes_moved == 256
    call()
    assert (out == x).all()


def test_an_op_that_the_reader_lacks_is_refused_at_its_line(monkeypatch):
    @gl.kernel
    def hyperbolic(x):
        ct.store(x, 0, ct.cosh(ct.load(x, 0, 2)))

    monkeypatch.delitem(reader._NAMES, OPS["cosh"].opcode)
    with pytest.raises(
        gl.CompileError, match=r"can't read the Tile IR op .* new to gpulab"
    ) as caught:
        hyperbolic[1](np.ones(2, "f4"))
    assert "ct.cosh" in caught.value.location.text


def test_a_values_operands_are_found_by_its_op_and_a_misspelt_op_is_refused():
    flow = Dataflow(add_call().program())
    [op] = (op for op in flow.ops if op.name == "addf")
    assert flow.operands_of(op.results[0], "addf") == op.inputs
    assert flow.operands_of(op.results[0], "mulf") == ()
    with pytest.raises(KeyError, match="fadd"):
        flow.operands_of(op.results[0], "fadd")
