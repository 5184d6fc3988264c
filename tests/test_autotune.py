"""gl.autotune. With no GPU it only reads its table, so these tests write the entries that a GPU would."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import numpy as np
import pytest
from straying import STRAYING, straying_call
from support import ZERO, add, add_call, assert_equal, cover, define

import gpulab as gl
from gpulab import events
from gpulab.measure.autotuned.choosing import Chooser
from gpulab.measure.autotuned.keys import key_of
from gpulab.measure.autotuned.tables import ChoiceTable
from gpulab.measure.tuning import TuningStarted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned.json"


@pytest.fixture
def searches():
    started = []
    stop = events.subscribe(
        lambda event: isinstance(event, TuningStarted) and started.append(event)
    )
    yield started
    stop()


def enter(path, call, config, space="auto", own_key=None):
    table = ChoiceTable(path)
    chooser = Chooser(call, space, table)
    key = key_of(call, chooser.tuned, own_key)
    with table.locked() as refusal:
        table.add(chooser.entry_for(call, key, config, call.device.name), refusal)


def launched(fast, grid, n, T=256):
    """Makes the launch twice, the slow way and the quick one, and returns the second call."""
    for _ in range(2):
        a, b, out, _ = add_call(n).values
        fast[grid](a, b, out, T=T)
        assert_equal(out, a + b)
    return fast[grid].bind(a, b, out, T=T)


def test_an_entry_serves_its_key_and_no_other(xp, path, searches):
    enter(path, add_call(4000), {"T": 1024, "occupancy": 2})
    fast, before = gl.autotune(add, table=path), path.read_bytes()
    for n, grid in ((4000, cover), (2049, cover), (4096, 16), (2500, 10)):
        call = launched(fast, grid, n)
        assert (call.args["T"], call.grid) == (1024, (ct.cdiv(n, 1024),))
        assert call.kernel.hints == {"occupancy": 2}
    assert launched(fast, cover, 4000, T=64).args["T"] == 1024
    assert launched(pickle.loads(pickle.dumps(gl.autotune(add, table=path))), cover, 4000).grid == (
        4,
    )
    assert fast[3].bind(*add_call(4000).values).args["T"] == 256  # a part of the array
    if xp is np:
        assert launched(fast, cover, 2048).args["T"] == 256
        assert fast[cover].bind(*(np.zeros(4000) for _ in "abc"), 256).args["T"] == 256
        assert fast[cover].bind(*(np.zeros(8000, "f4")[::2] for _ in "abc"), 256).args["T"] == 256
    assert (searches, path.read_bytes()) == ([], before)


TOTAL = """
    @gl.kernel
    def total(x, out, n, T: ct.Constant[int]):
        t = ct.zeros((T,), ct.float32)
        for k in range({turns}):
            t += ct.load(x, (k,), (T,){padding})
        ct.store(out, (0,), GAIN * ct.sum(t, keepdims=True))
"""


@pytest.mark.parametrize(
    ("turns", "padding", "everywhere"),
    [("x.shape[0] // T", "", False), ("n // T", "", False), ("ct.cdiv(x.shape[0], T)", "", False),
     ("ct.cdiv(x.shape[0], T)", ", padding_mode=ZERO", True)],
)  # fmt: skip
def test_the_choice_is_right_for_every_length_of_its_key(xp, path, turns, padding, everywhere):
    kernel = define(TOTAL.format(turns=turns, padding=padding), ZERO=ZERO, GAIN=1)["total"]
    x, out = xp.ones(1024, "f4"), xp.zeros(1, "f4")
    enter(path, kernel[1].bind(x, out, 1024, 32), {"T": 256})
    fast = gl.autotune(kernel, table=path)
    for n in [*range(1024, 512, -32)] * 2:
        call = fast[1].bind(x if turns[0] == "n" else x[:n], out, n, 32)
        call()
        assert (float(out[0]), call.args["T"]) == (n, 256 if everywhere or n % 256 == 0 else 32)


@pytest.mark.parametrize("name", STRAYING)
def test_a_choice_is_not_used_at_a_length_where_it_strays(path, name):
    whole = straying_call(name, 8192)
    enter(path, whole, {"T": 32})
    fast, (x, out, _) = gl.autotune(whole.kernel, table=path)[whole.given_grid], whole.values
    calls = [fast.bind(x[:n], out[:n], 8) for n in (8192, 4112, 4160) * 2]
    assert [call.args["T"] for call in calls] == [32, 8, 32] * 2
    assert all(map(gl.check, calls))


def test_a_grid_that_rounds_down_and_a_key_of_ones_own(xp, path):
    enter(path, add_call(4096), {"T": 1024}, own_key="(1, 'all')")
    fast = gl.autotune(add, key=lambda args: (np.int64(args["a"].ndim), "all"), table=path)
    floor = lambda args: args["out"].shape[0] // args["T"]
    assert [launched(fast, floor, n).args["T"] for n in (1024, 1280, 256)] == [1024, 256, 256]
    assert launched(fast, cover, 100_000).args["T"] == 1024
    in_a_list = gl.autotune(add, key=lambda args: [1, "all"], table=path)
    assert launched(in_a_list, cover, 100).args["T"] == 1024
    with pytest.raises(gl.LaunchError, match="numbers or strings"):
        gl.autotune(add, key=lambda args: args["a"])[cover](*add_call().values)


def test_another_source_or_space_has_entries_of_its_own(path):
    space = define(TOTAL.format(turns="n // T", padding=""), GAIN=1)
    args = np.ones(1024, "f4"), np.zeros(1, "f4"), 1024, 32
    enter(path, space["total"][1].bind(*args), {"T": 256}, {"T": [128, 256]})
    fast = gl.autotune(space["total"], {"T": iter([256, 128])}, table=path)
    assert fast[1].bind(*args).args["T"] == 256
    assert gl.autotune(space["total"], {"T": [64]}, table=path)[1].bind(*args).args["T"] == 32
    space["GAIN"] = 2
    assert fast[1].bind(*args).args["T"] == 32
    with pytest.raises(gl.LaunchError, match="Make `n` a ct.Constant"):  # noqa: RUF043
        gl.autotune(space["total"], {"n": [1]})[1](*args)


def test_an_entry_outlives_the_addresses_of_the_kernels_globals(path):
    source = TOTAL.format(turns="n // T", padding="").replace(
        "GAIN", "ct.static_eval(settings.gain)"
    )
    source += "    class Settings:\n        gain = 2\n    settings = Settings()\n"
    first, second = (define(source)["total"] for _ in range(2))
    args = np.ones(1024, "f4"), np.zeros(1, "f4"), 1024, 32
    enter(path, first[1].bind(*args), {"T": 256})
    assert gl.autotune(second, table=path)[1].bind(*args).args["T"] == 256


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_is_read_as_an_editor_saves_it(path, encoding):
    enter(path, add_call(), {"T": 512})
    content = json.loads(path.read_text()) | {"remark": "für später"}
    text = json.dumps(content, indent="\t", sort_keys=True, ensure_ascii=False)
    path.write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    path.chmod(0o640)
    assert launched(gl.autotune(add, table=path), cover, 1000).args["T"] == 512
    enter(path, add_call(100), {"T": 64})
    after = json.loads(path.read_bytes())
    assert (after["remark"], len(after["entries"])) == ("für später", 2)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "damaged: it isn't JSON"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "line 1"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (lambda text: '{"name": "other"}', 'no "version"'),
        (lambda text: text.replace('"gpu"', '"GPU"'), 'entry 1 has no proper "gpu"'),
        (lambda text: text.replace("512", '"512"'), "can't be given T='512'"),
        (lambda text: text.replace('"T": 512', '"out": 512'), "can't be given out=512"),
        (lambda text: text.replace('"T": 512', '"occupancy": 999'), "damaged.*occupancy"),
    ],
)
def test_a_damaged_or_newer_table_is_refused_and_kept(xp, path, change, message):
    enter(path, add_call(), {"T": 512})
    opened_before = gl.autotune(add, table=path)
    path.write_text(text := change(path.read_text()))
    for fast in (lambda: opened_before, lambda: gl.autotune(add, table=path)):
        with pytest.raises(gl.Error, match=message):
            launched(fast(), cover, 1000)
    assert path.read_text() == text


def test_a_choice_that_doesnt_compile_is_passed_over_with_a_warning(path):
    enter(path, add_call(), {"T": 48})
    with pytest.warns(UserWarning, match="T=48 doesn't compile"):
        assert launched(gl.autotune(add, table=path), cover, 1000).args["T"] == 256


def test_processes_that_write_at_once_lose_nothing(path):
    script = """if True:
        import sys
        from gpulab.measure.autotuned.tables import FIELDS, ChoiceTable
        table = ChoiceTable(sys.argv[1])
        for i in range(25):
            with table.locked():
                table.add(dict.fromkeys(FIELDS, f"{sys.argv[2]}{i}") | {"config": {}})
            table.entries()
    """
    with ThreadPoolExecutor() as pool:
        write = lambda name: subprocess.run([sys.executable, "-c", script, path, name], check=True)
        list(pool.map(write, "abcd"))
    assert len({entry["key"] for entry in ChoiceTable(path).entries()}) == 100


def test_bad_arguments(tmp_path):
    for options, message in [
        ({"space": "best"}, "`space` is"),
        ({"key": ["a"]}, "`key` is a function"),
        ({"table": {}}, "path of a JSON file"),
        ({"table": tmp_path}, "can't be read"),
    ]:
        with pytest.raises(gl.Error, match=message):
            gl.autotune(add, **options)
    with pytest.raises(gl.LaunchError, match="needs a grid"):
        gl.autotune(add)()


@pytest.mark.gpu
def test_the_first_launch_searches_on_copies_and_the_table_serves_a_cpu(path, searches):
    fast, n = gl.autotune(add, table=path), 2**22
    x = gl.xp.ones(n, "f4")
    for length in (n, n - 5, n):
        fast[ct.cdiv(length, 32)](*[x[:length]] * 3, T=32)
    assert (float(x[0]), float(x[-1]), len(searches)) == (8, 4, 1)
    [entry] = json.loads(path.read_text())["entries"]
    assert entry["config"]["T"] > 32
    for y in (x, gl.to_numpy(x)):
        assert (
            gl.autotune(add, table=path)[cover].bind(y, y, y, 32).args["T"] == entry["config"]["T"]
        )
    assert len(searches) == 1
    path.write_text(path.read_text().replace(entry["gpu"], "another card"))
    gl.autotune(add, table=path)[cover](x, x, x, T=32)
    assert (len(searches), len(json.loads(path.read_text())["entries"])) == (2, 2)


@pytest.mark.gpu
def test_a_capture_reads_the_table_and_the_search_waits(path, searches):
    space, known, new = {"T": [512]}, add_call(4000), add_call(9000)
    enter(path, known, {"T": 512}, space)
    fast, stream = gl.autotune(add, space, table=path), gl.xp.cuda.Stream(non_blocking=True)
    gl.xp.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        for call in (known, new):
            fast[cover](*call.values)
        assert [fast[cover].bind(*call.values).args["T"] for call in (known, new)] == [512, 256]
        stream.end_capture().launch(stream)
    stream.synchronize()
    assert not searches
    for call in (known, new):
        assert_equal(call.args["out"], 3 * call.args["a"])
    assert (fast[cover].bind(*new.values).args["T"], len(searches)) == (512, 1)


@pytest.mark.gpu
def test_tensors_and_a_table_that_cant_be_written(tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "tuned.json.lock").mkdir()
    fast = gl.autotune(add, {"T": [512]}, table=tmp_path / "tuned.json")
    x, out = torch.ones(5000, device="cuda"), torch.zeros(5000, device="cuda")
    with pytest.warns(UserWarning, match="isn't saved"):
        fast[20](x, x, out, T=256)
    fast[20](out, x, x, T=256)
    assert (x == 3).all()
    assert fast[20].bind(x, x, out, T=256).grid == (10,)


def test_it_is_a_decorator_too_and_says_what_to_pass_in_its_place():
    fast = gl.autotune(space={"T": [64]})(add)
    assert (fast.kernel, fast.space) == (add, [{"T": 64}])
    with pytest.raises(gl.LaunchError, match=r"Pass its `\.kernel`"):
        gl.launch(None, 1, fast, ())
