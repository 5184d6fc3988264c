"""gl.export gives plain cuTile that is the same program, and a launch that refuses what it must."""

import importlib
import os
import pickle
import subprocess
import sys
import textwrap

import cuda.tile as ct
import numpy as np
import pytest
from cases import kernels
from generated import generate
from support import add, add_call, cover, define, matmul_call, normal, wide

import gpulab as gl
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist
from gpulab.measure.auto.sizes import tile_sizes
from gpulab.tileir.identity import same_code

SEEDS = int(os.environ.get("GPULAB_SEEDS", "3"))
APART = """
import importlib, pickle, sys
sys.modules["gpulab"] = None  # so that importing it fails
import cuda.tile as ct
jobs, done = pickle.load(sys.stdin.buffer), []
for number, (source, job) in enumerate(jobs):
    open(f"exported{number}.py", "w", encoding="utf-8").write(source)
    importlib.invalidate_caches()
    done.append(work(importlib.import_module(f"exported{number}"), *job))
pickle.dump(done, open("done", "wb"))
"""
COMPILE = """
def work(module, name, constraints):
    import io
    convention = ct.compilation.CallingConvention.cutile_python_v3()
    signature = ct.compilation.KernelSignature(constraints, convention, f"{name}_kernel")
    options = dict(gpu_code=None, output_format="tileir_bytecode", bytecode_version="13.5")
    ct.compilation.export_kernel(getattr(module, name), [signature], code := io.BytesIO(), **options)
    return code.getvalue()
"""
LAUNCH = """
def work(module, *args):
    import cupy, numpy
    args = [cupy.asarray(x) if isinstance(x, numpy.ndarray) else x for x in args]
    module.launch(cupy.cuda.get_current_stream(), *args)
    return [x.get().tobytes() for x in args if isinstance(x, cupy.ndarray)]
"""


def without_gpulab(folder, work, jobs):
    """`work(module, *job)` for each source and job, in a process that can't import gpulab."""
    done = subprocess.run(
        [sys.executable, "-c", work + APART],
        cwd=folder,
        input=pickle.dumps(jobs),
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads((folder / "done").read_bytes())


def examples(dtype):
    def array(*shape, seed=0):
        return gl.asarray(normal(*shape, seed=seed), dtype)

    values = gl.asarray(np.random.default_rng(0).integers(0, 16, 5000, "i4"))
    return [
        gemm.bind(array(300, 136), array(136, 520, seed=1), array(300, 520)),
        attention.bind(*(array(3, 200, 64, seed=seed) for seed in range(4))),
        softmax.bind(array(7, 1000), array(7, 1000)),
        layer_norm.bind(array(7, 1000), array(1000), array(1000, seed=1), array(7, 1000)),
        stencil.bind(gl.asarray(normal(21, 300)), gl.xp.zeros((19, 298), "f4")),
        histogram.bind(values, gl.xp.zeros((3, 16), "i4")),
    ]


def cases():
    for kernel, grid, args, _ in kernels.CASES.values():
        moved = (gl.asarray(x.copy()) if isinstance(x, np.ndarray) else x for x in args)
        yield gl.kernel(kernel)[grid].bind(*moved)


def loaded(what):
    """The export's globals, with `run` to launch it through gpulab on any device."""
    names = define(gl.export(what), ct=None, gl=None)

    def run(*args, **keywords):
        grid, values = names["prepare"](*args, **keywords)
        gl.launch(None, grid, names[what.kernel.__name__], values)

    return type("Module", (), names | {"run": run})


def zeros(*shape):
    return np.zeros(shape, "f4")


def test_it_compiles_to_the_same_program_without_gpulab(tmp_path):
    narrow = [gl.asarray(zeros(64, 64), each) for each in ("float8_e4m3fn", "bfloat16", "bfloat16")]
    calls = [twist.bind(*narrow), *examples("bfloat16"), *cases()]
    for space in (define(generate(seed).source) for seed in range(SEEDS)):
        calls.append(space["kernel"][space["grid"]].bind(*space["arguments"]))
    jobs = [(gl.export(call), (call.kernel.__name__, call.binding.constraints)) for call in calls]
    theirs = without_gpulab(tmp_path, COMPILE, jobs)
    ours = [call.kernel.build().bytecode(call.binding) for call in calls]
    assert all(map(same_code, ours, theirs))
    assert not any(map(same_code, ours, theirs[1:]))


@pytest.mark.gpu
def test_it_gives_the_same_bits_without_gpulab(tmp_path):
    calls = [*examples("float16"), *cases(), matmul_call(130, 70, 33, dtype="float16")]
    exported, jobs = [*calls[:-1], matmul_call(64, 64, 64, dtype="float16")], []
    for call, original in zip(calls, exported, strict=True):
        pairs = zip(call.args.values(), call.kernel.annotations, strict=True)
        given = (value for value, annotation in pairs if not annotation.constant)
        jobs.append((gl.export(original), [x if np.isscalar(x) else gl.to_numpy(x) for x in given]))
    for call, theirs in zip(calls, without_gpulab(tmp_path, LAUNCH, jobs), strict=True):
        call()
        assert [gl.to_numpy(a.owner).tobytes() for a in call.arrays] == theirs, call


def test_programs_that_differ_in_a_string_or_a_hint_are_not_the_same():
    def code(message, hints=""):
        source = f"@gl.kernel{hints}\ndef k(x):\n    ct.assert_(x.shape[0] > 1, {message!r})"
        call = define(source)["k"][1].bind(zeros(4))
        return call.kernel.build().bytecode(call.binding)

    assert same_code(code("a"), code("a", "()"))
    assert not same_code(code("a"), code("b"))
    assert not same_code(code("a"), code("a", "(occupancy=2)"))


def test_a_kernel_keeps_its_text_and_says_what_was_tried():
    space = define(
        '''
        Size = ct.Constant[int]
        # Found by trial.
        GAIN = 3  # not 4

        def unused(): pass

        # Halves.
        @ct.function
        def half(t, by=GAIN - 1):  # π
            """Its docstring."""
            return t / by
            # That is all.

        @gl.kernel(occupancy=ct.ByTarget(sm_90=2, default=4))  # two fit
        def scale(x, T: Size = 4):
            ct.assert_(x.shape[0] > 0)
            ct.store(x, (0,), half(ct.load(x, (0,), (T,))) * GAIN)
        '''
    )
    assert "It was not compiled" in gl.export(space["scale"])
    space["scale"][1](zeros(4))
    assert gl.export(space["scale"]) == textwrap.dedent(
        '''\
        """The kernel scale in plain cuTile, exported by gpulab.

        It was compiled, and gave the same Tile IR as the original.
        """

        import cuda.tile as ct

        Size = ct.Constant[int]
        # Found by trial.
        GAIN = 3  # not 4


        # Halves.
        @ct.function
        def half(t, by=GAIN - 1):  # π
            """Its docstring."""
            return t / by
            # That is all.


        # two fit
        @ct.kernel(occupancy=ct.ByTarget(sm_90=2, default=4))
        def scale(x, T: Size = 4):
            ct.assert_(x.shape[0] > 0)
            ct.store(x, (0,), half(ct.load(x, (0,), (T,))) * GAIN)
        '''
    )


# Each is the start of a cell, and what the kernel computes from the tile `t`.
STYLES = {
    "factories": (
        """
        def times(by):
            def apply(t, extra=by * 2):
                return t * by + extra
            return apply
        double, triple, by = times(2), times(3), 7
        """,
        "double(triple(t)) + by",
    ),
    "aliases": (
        """
        import cuda.tile, math as m, numpy
        import cuda.tile as tile
        from cuda.tile import exp as e, float64 as wide
        from math import pi
        F, HALF, act = numpy.float32, numpy.float32(0.5), ct.tanh
        """,
        "act(cuda.tile.sin(tile.cos(e(t)))).astype(wide).astype(F) * m.e * pi * HALF",
    ),
    "a helper named as a builtin": (
        """
        def limit(t): return t + max(1, 2)
        inner = define("def max(t): return ct.maximum(t, 0)\\ndef f(t): return max(t)")["f"]
        """,
        "inner(limit(t))",
    ),
    "values": (
        """
        import math, types, numpy as np
        LOW, TAPS, TABLE = -math.inf, (1, (2.5, None)), {"gain": [3, 4]}
        WEIGHTS, CONFIG = np.array([1, 2], "i2"), types.SimpleNamespace(n=5, other=object())
        """,
        'ct.maximum(t, LOW) * TAPS[1][0] + ct.static_eval(TABLE["gain"][1] + int(WEIGHTS.sum()) + CONFIG.n)',
    ),
    "classes": (
        """
        import dataclasses, enum, typing
        class Mode(enum.IntEnum):
            UP = 1  # the usual
            DOWN = enum.auto()
        class Base:
            shift, log = 1, object()
        class Config(Base):
            @staticmethod
            def f(t): return t + Config.shift
        Base.shift = 9
        @dataclasses.dataclass(frozen=True)
        class Line:
            "A line."
            slope: float
            mode: Mode = dataclasses.field(default=Mode.UP, kw_only=True)
            def __call__(self, t) -> "Line":
                return t * self.steep if self.mode == Mode.UP else -t
            @property
            def steep(self): return self.slope + UNIT.slope
        UNIT = Line(1.0, mode=Mode.DOWN)
        class Pair(typing.NamedTuple):
            a: int
            b: int = 2
        PAIR = Pair(1)
        """,
        "Config.f(Line(2.0)(UNIT(t))) + ct.static_eval(PAIR.b)",
    ),
    "decorators and lambdas": (
        """
        import contextlib, functools
        def twice(f):
            def both(t): return f(f(t))
            return both
        @twice
        def step(t): return t + 1
        @functools.cache
        def cube(n): return n**3
        first, second = (lambda: 1), (lambda: lambda: 2)()
        @contextlib.contextmanager
        def nothing():
            yield
        def inside(t):
            with nothing():
                return_value = ct.reduce(t, 0, lambda a, b: a + b, 0)
            return return_value
        """,
        "step(t) + inside(t) + ct.static_eval(cube(2) + first() + 10 * second())",
    ),
    "text": (
        '''
        WORDS = 'a"""b\\'\\n\\\\ \\N{LINE SEPARATOR}{x}\\0'
        def make(WORDS):
            def check(t):
                ct.static_assert(t.ndim == 1, f"é {WORDS!r} {t.shape}")
                size = ct.static_eval(len("""
                    two lines""") + len(f"{WORDS}"))
                return t + (size +
        1)
            return check
        check = make("other")
        ''',
        "check(t) + ct.static_eval(len(WORDS))",
    ),
    "linalg": (
        "from gpulab import linalg",
        "linalg.tile_cholesky((t * 0 + 1).reshape((2, 2)) + 1).reshape((4,))",
    ),
}


def styled(start, expression):
    kernel = f"@gl.kernel\ndef k(x):\n    t = ct.load(x, (0,), (4,))\n    ct.store(x, (0,), {expression})"
    return define(f"{textwrap.dedent(start)}\n{kernel}", define=define)["k"]


@pytest.mark.parametrize("style", STYLES)
def test_what_a_kernel_uses_is_carried_along(style):
    call = styled(*STYLES[style])[1].bind(x := normal(4))
    module = loaded(call)
    module.run(y := x.copy())
    call()
    np.testing.assert_array_equal(x, y)
    assert "import gpulab" not in gl.export(call) and "from gpulab" not in gl.export(call)
    if style != "classes":  # a pinned kernel is a copy, as a tuner's or a graph's may be
        loaded(call.on({})).run(y := normal(4))
        np.testing.assert_array_equal(x, y)


def test_helpers_of_other_files_and_cells(shell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = (
        "# -*- coding: latin-1 -*-\nimport gpulab\nGAIN = 2\n\ndef f(t):\n\treturn t * GAIN  # é\n"
    )
    (tmp_path / "my_tiles.py").write_bytes(text.replace("\n", "\r\n").encode("latin-1"))
    importlib.invalidate_caches()
    shell.ok("import enum, my_tiles\nclass Sign(enum.Enum):\n    PLUS = 1\nGAIN = 5")
    shell.ok("def f(t):\n    return my_tiles.f(t) + GAIN")
    shell.ok(
        "%%tile\n@ct.kernel\ndef k(x, sign: ct.Constant):\n"
        "    if sign == Sign.PLUS:\n        ct.store(x, (0,), f(ct.load(x, (0,), (4,))))"
    )
    shell.ok("GAIN = 7\ncall = k[1].bind(np.ones(4, 'f4'), Sign.PLUS)")
    del sys.modules["my_tiles"]
    source = shell.ok("gl.export(call)").value
    assert "# é" in source and not any(x in source for x in ("my_tiles", "%%tile", "gpulab_", "\r"))
    loaded(shell.ns["call"]).run(x := np.ones(4, "f4"))
    assert x.tolist() == [9] * 4
    assert "It was compiled" in gl.export(shell.ns["k"])


@pytest.mark.parametrize(
    ("start", "expression", "words"),
    [("import threading; LOCK = threading.Lock()", "ct.static_eval(LOCK and t)",
      "`LOCK` is an object of the class lock"),
     ("LOOP = []; LOOP.append(LOOP)", "t + ct.static_eval(len(LOOP))", "`LOOP` holds itself"),
     ("BIG = list(range(5000))", "t + ct.static_eval(BIG[1])", "`BIG` has 5,000 items"),
     ("f = eval('lambda: 1')", "t + ct.static_eval(f())", "`f` has no source"),
     ("", "t + ct.static_eval(len(gl.to_numpy([1])))", "`gl.to_numpy` is a part of gpulab"),
     ("", "t + missing", "`missing` is not defined")],
)  # fmt: skip
def test_what_cant_be_exported_is_refused_at_its_line(start, expression, words):
    with pytest.raises(gl.CompileError, match=words) as caught:
        gl.export(styled(start, expression))
    assert expression in caught.value.location.text


def test_a_kernel_that_was_pickled():
    call = add_call()
    kernel = pickle.loads(pickle.dumps(call.kernel))
    assert loaded(kernel[cover].bind(*call.args.values())).prepare(*[zeros(9) for _ in "abc"])[
        0
    ] == (1,)


@pytest.mark.parametrize("start", ["f = lambda t: t", "f = {0: abs,\n 1: lambda t: t}[1]"])
def test_the_kernels_own_errors_come_first(start):
    with pytest.raises(gl.CompileError, match="calls a lambda from outside"):
        gl.export(styled(start, "f(t)")[1].bind(zeros(4)))


def test_an_export_that_would_differ_is_refused():
    start = "N = 3\ndef get(): return globals().get('N', 4)"
    kernel = styled(
        f"{start}\nclass C:\n    get = staticmethod(get)", "t + ct.static_eval(C.get())"
    )
    with pytest.raises(gl.CompileError, match="compiles to other Tile IR"):
        gl.export(kernel[1].bind(zeros(4)))


@pytest.mark.parametrize("given", [None, "add", add.function, add[1]])
def test_bad_input(given):
    with pytest.raises(gl.LaunchError, match="takes a kernel, or a Call"):
        gl.export(given)


def test_a_grid_function_fits_other_sizes(xp):
    module = loaded(matmul_call(64, 64, 64, dtype="float16").replace(occupancy=2))
    a, b, out = list(matmul_call(130, 70, 33, dtype="float16").args.values())[:3]
    module.run(a, b, out=out)
    np.testing.assert_allclose(wide(out), wide(a) @ wide(b), atol=1e-3)
    assert gl.kernel(module.matmul).hints == {"occupancy": 2}
    with pytest.raises(ValueError, match=r"`b` to be float16 of shape \(33, any\), not"):
        module.run(a, b[1:], out)
    with pytest.raises(ValueError, match=r"`out` to be float32 .* not float16"):
        module.run(a, b, out.astype("f2"))
    with pytest.raises(TypeError, match="`a` must be an array, not a list"):
        module.run([1], b, out)


def accepted(call, lengths, *extra):
    prepare, found = loaded(call).prepare, []
    for n in lengths:
        try:
            prepare(*(zeros(n) for _ in call.arrays), *(each or n for each in extra))
            found.append(n)
        except ValueError:
            continue
    return found


def test_a_grid_that_the_tuner_derived_is_exported_as_a_function():
    text = gl.export(tile_sizes(add[4].bind(*add_call(1024).values)).call)
    assert 'ct.cdiv(args["out"].shape[0], args["T"])' in text and "grid is fixed" not in text


def test_a_grid_is_held_to_the_lengths_that_it_follows():
    a, b, out = arrays = zeros(512), zeros(512), zeros(512)
    n, lengths = 512, [1, 256, 512, 513, 1024]
    assert accepted(add[cover].bind(*arrays, 256), lengths) == lengths
    assert accepted(add[lambda args: ct.cdiv(len(b), 256)].bind(*arrays, 256), lengths) == lengths
    assert accepted(add[2].bind(*arrays, 256), lengths) == [512]
    assert accepted(add[lambda args: ct.cdiv(n, args["T"])].bind(*arrays, 256), lengths) == [512]
    assert accepted(add[lambda args: min(cover(args), 132)].bind(*arrays, 256), lengths) == [512]
    assert accepted(add[lambda _: out.size // 256].bind(*arrays, 256), lengths) == [256, 512, 1024]
    changed = add[lambda args: ct.cdiv(n, args["T"])].bind(a, b, out, 256)
    n = 5
    assert "left behind: it now gives (1,)" in gl.export(changed)
    assert loaded(changed).prepare(*arrays)[0] == (2,)


SHAPED = define(
    """
    @gl.kernel
    def masked(x, out, n, N: ct.Constant[int], T: ct.Constant[int]):
        i = ct.bid(0) * T + ct.arange(T, dtype=ct.int32)
        ct.scatter(out, i, ct.where(i < min(n, N), ct.gather(x, i - 1), 0))

    @gl.kernel
    def persistent(x, out):
        for i in range(ct.bid(0), ct.cdiv(x.shape[0], 64), ct.num_blocks(0)):
            ct.store(out, (i,), ct.load(x, (i,), (64,)))

    @gl.kernel
    def scaled(x, out, by: tuple[ct.Constant, ct.Constant]):
        ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (by[0],)) * by[1] / 300)

    @gl.kernel
    def centred(x, out):
        mean = ct.sum(ct.load(x, (0,), (128,), padding_mode=ct.PaddingMode.ZERO)) / x.shape[0]
        ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (32,)) - mean)

    @gl.kernel
    def even(x, out, way: ct.Constant[str]):
        i = ct.bid(0) * 32 + ct.arange(32, dtype=ct.int32)
        if way == "unchecked":
            t = ct.gather(x, i, check_bounds=False)
        elif way == "assumed":
            t = ct.gather(x, i) * ct.assume_divisible_by(x.shape[0], 32)
        else:
            t = ct.load(x, (ct.bid(0),), (32,))
        ct.scatter(out, i, t - ct.sum(t) if way == "summed" else t)

    @gl.kernel
    def prepared(prepared, prepare):
        ct.store(prepare, (0,), ct.load(prepared, (0,), (4,)))

    @gl.kernel
    def partial_sums(x, out):
        ct.store(out, (ct.bid(0),), ct.sum(ct.load(x, (ct.bid(0),), (64,)), 0, keepdims=True))
    """
)


def test_constants_and_numbers_that_stand_for_lengths():
    masked, lengths = SHAPED["masked"], [64, 100, 128, 300]
    bind = lambda grid, n, limit: masked[grid].bind(zeros(n), zeros(n), n, limit, 128)
    assert accepted(bind(cover, 100, 100), lengths, None) == [100]
    assert accepted(bind(cover, 128, 10**6), lengths, None) == lengths  # T only happens to be equal
    by_number = bind(lambda args: ct.cdiv(args["n"], 128), 100, 10**6)
    assert accepted(by_number, lengths, None) == lengths
    assert accepted(by_number, lengths, 64) == [64]
    assert accepted(SHAPED["persistent"][2].bind(zeros(100), zeros(100)), lengths) == lengths


@pytest.mark.parametrize(
    ("n", "by", "free"),
    [(64, 3, True), (100, 100, False), (100, 0.01, False), (100, 0.1, False), (300, 3, False)],
)
def test_a_number_that_was_made_from_a_length_holds_it(n, by, free):
    call = SHAPED["scaled"][lambda args: ct.cdiv(len(args["x"]), 64)].bind(
        zeros(n), zeros(n), (64, by)
    )
    assert accepted(call, [n, 500]) == [n, 500][: 1 + free]


def test_one_access_that_doesnt_follow_a_length_holds_it():
    call = SHAPED["centred"][lambda args: ct.cdiv(len(args["x"]), 32)].bind(zeros(100), zeros(100))
    assert accepted(call, [100, 500]) == [100]


@pytest.mark.parametrize("way", ["unchecked", "assumed", "summed", "harmless"])
def test_a_kernel_for_whole_tiles_is_held_to_them(way):
    call = SHAPED["even"][lambda args: ct.cdiv(len(args["x"]), 32)].bind(zeros(64), zeros(64), way)
    assert accepted(call, [320, 330]) == [320, 330][: 1 + (way == "harmless")]


def test_parameters_may_have_the_names_of_the_modules_functions():
    launch = loaded(SHAPED["prepared"][0].bind(zeros(4), zeros(4))).launch
    launch(None, zeros(4), prepare=zeros(4))
    assert launch.__globals__["prepared_"] is launch.__globals__["prepared"]
    with pytest.raises(gl.CompileError, match="`launch` is the name of both"):
        gl.export(define("@gl.kernel\ndef launch(): pass")["launch"][1].bind())


def test_a_row_must_fit_its_tile_and_each_block_its_place():
    rows = lambda args: args["x"].shape[0]
    prepare = loaded(softmax.softmax[rows].bind(zeros(7, 100), zeros(7, 100), 128)).prepare
    assert prepare(zeros(900, 100), zeros(900, 100))[0] == (900,)
    with pytest.raises(ValueError, match=r"shape \(any, 100\), not float32 of shape \(7, 129\)"):
        prepare(zeros(7, 129), zeros(7, 129))
    sums = SHAPED["partial_sums"][lambda args: len(args["x"]) // 64].bind(zeros(128), zeros(2))
    with pytest.raises(ValueError):
        loaded(sums).prepare(zeros(256), zeros(2))
    prepare = loaded(stencil.bind(zeros(21, 300), zeros(19, 298))).prepare
    assert prepare(zeros(10, 10), zeros(8, 8), 0.1)[0] == (1, 2)
    with pytest.raises(ValueError):
        prepare(zeros(8, 8), zeros(8, 8), 0.1)


@pytest.mark.parametrize("library", ["gl", "torch"])
def test_an_array_that_is_written_may_overlap_no_other(xp, library):
    module, x = loaded(add_call()), xp.ones(400, "f4")
    x = x if library == "gl" else pytest.importorskip("torch").from_dlpack(x)
    module.run(x[:100], x[:100], x[100:200])
    assert float(x.sum()) == 500
    for out in (x[99:199], x[:100], x[1::4]):
        with pytest.raises(ValueError, match="`out` is written, and overlaps `a`"):
            module.run(x[:100], x[:100], out)
    module.launch(None, x[:0], x[:0], x[:0])  # no blocks, so it needs no GPU
    with pytest.raises(gl.LaunchError, match="`out` is written, and overlaps `a` and `b`"):
        gl.export(add[cover].bind(x, x, x, 256))


def test_tuples_lists_and_dataclasses_as_arguments():
    space = define(
        """
        import dataclasses, enum
        class Op(enum.Enum):
            ADD, SUB = "+", "-"
        @dataclasses.dataclass(frozen=True)
        class Job:
            x: ct.Array
            op: Op
        @gl.kernel
        def max(stream, args, job, dtype, shape: ct.Constant, gain=2.0):
            t = ct.load(stream[1], (0,), shape) + ct.load(args[0], (0,), shape) * args[1]
            ct.store(job.x, (0,), (t if job.op == Op.ADD else -t).astype(dtype) * gain)
        """
    )
    x, out = np.ones(4, "f4"), zeros(4)
    job = space["Job"](zeros(4), space["Op"].ADD)
    module = loaded(space["max"][1].bind([x, x], (x, 1), job, np.float32, (4,)))
    module.run([x, 2 * x], (x, 3), module.Job(out, module.Op.ADD))
    assert out.tolist() == [10] * 4
    with pytest.raises(ValueError, match=r"need job\.op == Op\.ADD"):
        module.run([x, x], (x, 3), module.Job(out, module.Op.SUB))
    with pytest.raises(ValueError, match=r"need len\(stream\) == 2"):
        module.run([x, x, x], (x, 3), module.Job(out, module.Op.ADD))
