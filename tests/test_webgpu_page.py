"""Python's side of WGSL in the Code tab, and of a run in the page. test_webgpu_browser.py has a real page."""

import json
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from ipython_shell import open_tab
from ipywidgets.widgets.widget import _instances

import gpulab as gl
from gpulab.backends.webgpu.submissions import submission_of
from gpulab.measure import references, wgsl_listing
from gpulab.notebook import history, page_jobs
from gpulab.notebook.launch_panel import LaunchPanel
from gpulab.notebook.launches import Launch
from gpulab.notebook.page_reports import PageAdapter
from gpulab.notebook.views.base import saved_form
from gpulab.notebook.views.page_button import PageBox

LIMITS = {
    "maxComputeInvocationsPerWorkgroup": 1024,
    "maxComputeWorkgroupSizeX": 1024,
    "maxComputeWorkgroupStorageSize": 32768,
    "maxStorageBuffersPerShaderStage": 10,
    "maxStorageBufferBindingSize": 2**32 - 4,
    "maxBufferSize": 2**32,
}
FACTS = {"names": ["apple", "metal-3", ""], "fallback": False, "limits": LIMITS}
TIMES = {"samples_us": [10, 10.5, 9.5], "repeats": 1000, "timestamps": True}
SCALE = """\
%%tile
@ct.kernel
def scale(x, out, T: ct.Constant[int]):
    tile = ct.load(x, (ct.bid(0),), (T,))
    ct.store(out, (ct.bid(0),), tile * 3)
x = gl.xp.arange(1, 1025, dtype="f4")
out = gl.xp.ones_like(x)
scale[x.size // 256](x, out, T=256)"""
TRIPLED = 3 * np.arange(1, 1025, dtype="f4")


@pytest.fixture(autouse=True)
def no_earlier_edits():
    history._edits.clear()


class Page:
    """Sends a panel's button the messages of a page, and keeps those that it is sent."""

    def __init__(self, outcome):
        self.outcome, self.heard = outcome, []
        self.box = open_tab(outcome.panels[0], "Timing").children[-1]
        self.box.button.send = lambda message, buffers: self.heard.append((message, buffers))

    def say(self, kind, *buffers, ticket="one", **fields):
        """Returns the last reply."""
        self.heard.clear()
        message = {"ticket": ticket, "kind": kind, **fields}
        self.box.button._handle_custom_msg(message, list(map(memoryview, buffers)))
        return self.heard[-1][0] if self.heard else None

    def ask(self, ticket="one", **changes):
        """Returns the job, or None if it was refused."""
        return self.say("ask", ticket=ticket, adapter=FACTS | changes).get("job")

    def run(self, *answer, times=TIMES, **changes):
        """With these arrays as the parts of the answer. Returns what the panel shows."""
        assert self.ask(**changes), self.shown
        for part in answer:
            self.say("bytes", part.tobytes())
        assert self.say("ran", times=times)["kind"] == "end"
        return self.shown

    @property
    def shown(self):
        return saved_form(self.box).replace("&#x27;", "'")

    @property
    def labels(self):
        [chart] = self.box.children[-1].children[-1].charts
        return [label for _, label in chart["y"]["ticks"]]


def cell(body, launch):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return f"%%tile\n@ct.kernel\ndef kernel(x, out):\n{lines}{launch}"


def wgsl_rows(outcome):
    view = open_tab(outcome.panels[0], "Code")
    view.language = "WGSL"
    rows = json.loads(zlib.decompress(view.listing))
    return [(text, [view.source[row][0] for row in origins]) for text, origins in rows]


def test_the_code_tab_links_wgsl_to_the_source(xp, shell):
    rows = wgsl_rows(shell.ok(SCALE))
    assert any("@compute" in text and not lines for text, lines in rows)
    assert {line for _, lines in rows for line in lines} == {4, 5}
    assert any("* 3" in text and "//" not in text and lines == [5] for text, lines in rows)


def test_wgsl_needs_no_snapshot_and_says_why_there_is_none(shell, monkeypatch):
    monkeypatch.setenv("GPULAB_SNAPSHOT_MB", "0")
    assert len(wgsl_rows(shell.ok(SCALE))) > 10
    [(text, _)] = wgsl_rows(shell.ok(SCALE.replace('"f4"', '"f8"')))
    assert "64" in text and "failed with" not in text


def test_nothing_is_compiled_or_sent_until_it_is_asked_for(shell, monkeypatch):
    called = []
    for module in (wgsl_listing, page_jobs):
        monkeypatch.setattr(module, "submission_of", lambda *given: called.append(given))
    page = Page(outcome := shell.ok(SCALE))
    assert open_tab(outcome.panels[0], "Code").languages == ["Tile IR", "PTX", "SASS", "WGSL"]
    assert not (called or page.heard or page.shown)
    assert len(json.dumps(page.box.button.get_state(), default=str)) < 5000


def test_a_right_answer_adds_its_time_and_only_the_inputs_travel(xp, shell):
    page = Page(shell.ok(SCALE))
    job = page.ask()
    [[sent]] = (buffers for message, buffers in page.heard if message["kind"] == "bytes")
    assert (TRIPLED / 3).tobytes() in bytes(sent) and len(sent) <= 4096 + 256
    assert [size for *_, size in job["wanted"]] == [4096]
    assert [(s["writable"], s["updated"]) for s in job["storages"]] == [(0, 0), (1, 0)]
    shown = page.run(TRIPLED)
    for part in (
        "apple metal-3",
        "10 µs",
        "GPU time",
        "agrees with the CPU's",
        "timestamp queries",
    ):
        assert part in shown
    assert "software" not in shown and "agrees with" in page.outcome.html
    assert gl.to_numpy(shell.ns["out"]).tolist() == TRIPLED.tolist()


def test_arrays_on_the_labs_own_adapter_go_to_the_page_too(webgpu, shell):
    page = Page(shell.ok(SCALE.replace("%%tile", "%%tile --device webgpu")))
    assert "agrees" in page.run(TRIPLED)
    shader = submission_of(page.box._launch.call, webgpu.capabilities).shader
    assert [text for text, _ in wgsl_rows(page.outcome)] == shader.wgsl.splitlines()


def test_a_graphs_launch_has_the_button(shell):
    shell.ok(SCALE.replace("%%tile", "%%tile --quiet"))
    saves = []
    opened = LaunchPanel(
        Launch(shell.ns["scale"][4].bind(shell.ns["x"], shell.ns["out"], 256)),
        None,
        lambda: saves.append(1),
    )
    page = Page(SimpleNamespace(panels=[opened.box.view]))
    saves.clear()
    assert "agrees" in page.run(TRIPLED) and saves


def test_a_wrong_answer_is_said_plainly_and_its_time_isnt_kept(xp, shell):
    wrong = TRIPLED.copy()
    wrong[300] += 1
    shown = Page(shell.ok(SCALE)).run(wrong)
    assert "Its answer differs" in shown and "1 of the 1,024 elements" in shown
    assert "out[300]: 904.0, not 903.0" in shown and "Block (1" in shown
    assert "10 µs" in shown and not any("browser" in device for _, device, _ in history._edits)


def test_rounding_is_no_wrong_answer(shell):
    assert "agrees" in Page(shell.ok(SCALE)).run(np.nextafter(TRIPLED, np.float32(0)))


def test_edits_are_kept_for_each_adapter_and_apart_from_the_labs(shell):
    first = Page(shell.ok(SCALE))
    first.run(TRIPLED)
    first.run(TRIPLED)
    assert first.labels == ["Cell 2"]
    shell.ok(SCALE.replace("* 3", "* 5"))  # which is never run in the page
    page = Page(shell.ok(SCALE.replace("* 3", "* 6")))
    shown = page.run(2 * TRIPLED, times=TIMES | {"samples_us": [5]})
    assert page.labels == ["Cell 2", "Cell 4: 3 → 6"] and "2.00× faster" in shown
    page.run(2 * TRIPLED, names=["cpu"])
    assert page.labels == ["Cell 4"]
    last = open_tab(shell.ok(SCALE).panels[0], "Timing").children[0].charts[-1]
    assert len(last["y"]["ticks"]) == 4 and "10 µs" not in last["marks"][0]["data"]["tip"][0]


def test_an_edit_has_the_globals_of_its_launch(shell):
    source = SCALE.replace("* 3", "* GAIN").replace("@ct", "GAIN = 3\n@ct")
    Page(shell.ok(source)).run(TRIPLED)
    page = Page(shell.ok(source.replace("= 3", "= 6")))
    shell.ok("GAIN = 7; x[:] = 0")
    assert "agrees" in page.run(2 * TRIPLED)
    assert page.labels == ["Cell 2", "Cell 3: GAIN=6"]


@pytest.mark.parametrize(
    "changes", [{"fallback": True}, {"names": ["google", "swiftshader"]}, {"names": ["llvmpipe"]}]
)
def test_a_software_adapter_is_labelled(shell, changes):
    page = Page(shell.ok(SCALE))
    job = page.ask(**changes)
    shown = page.run(TRIPLED, *[np.zeros(4, "i4")] * (len(job["wanted"]) - 1), **changes)
    assert "software adapter time" in shown and "on the CPU" in shown and "GPU time" not in shown


def test_the_pages_clock_is_named_and_a_time_lost_in_noise_isnt_kept(shell):
    page = Page(shell.ok(SCALE))
    assert "the page's clock" in page.run(TRIPLED, times=TIMES | {"timestamps": False})
    for samples in ([0], [-1, 0.5, -2, 3]):
        shown = page.run(TRIPLED, times=TIMES | {"samples_us": samples})
        assert "too short" in shown and "agrees" in shown and "µs" not in shown


def test_a_name_stays_text(shell):
    shown = Page(shell.ok(SCALE)).run(TRIPLED, names=["<img src=x>\0\n$$a$$", "x" * 10**4])
    assert "&lt;img src=x&gt; $$a$$ x" in shown and "x" * 81 not in shown


def test_limits_become_capabilities():
    found = PageAdapter.of(FACTS | {"limits": LIMITS | {"maxComputeWorkgroupSizeX": 384}})
    wanted = {"threads": 256, "workgroup_bytes": 32768, "bindings": 10, "binding_bytes": 2**31}
    assert wanted.items() <= vars(found.capabilities).items()
    assert not (found.capabilities.features or found.capabilities.cuts_loops)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"names": "apple"}, "names"), ({"names": [1]}, "names"), ({"fallback": None}, "fallback"),
     ({"limits": []}, "limits"), ({"limits": {}}, "maxComputeInvocationsPerWorkgroup"),
     ({"limits": LIMITS | {"maxBufferSize": 1e9}}, "maxBufferSize"),
     ({"limits": LIMITS | {"maxComputeWorkgroupSizeX": 0}}, "is 0, and 128 is needed")],
)  # fmt: skip
def test_bad_facts_are_refused_by_name(changes, words):
    with pytest.raises(gl.DeviceError, match=words):
        PageAdapter.of(FACTS | changes)


def test_bad_answers_are_refused_by_name(shell):
    page = Page(shell.ok(SCALE))
    for samples in ([], [float("nan")], ["1"], None):
        assert "samples_us" in page.run(TRIPLED, times=TIMES | {"samples_us": samples})
    assert "repeats" in page.run(TRIPLED, times=TIMES | {"repeats": 0})
    assert "4,092 B in 1 parts, not 4,096 B" in page.run(TRIPLED[1:])
    assert "in 2 parts" in page.run(*[TRIPLED] * 5)
    assert page.say("ask")["kind"] == "end" and "names" in page.shown
    page.box.button._handle_custom_msg("ask", [])
    assert "agrees" in page.run(TRIPLED)


def test_large_arrays_go_in_small_messages_and_too_large_ones_dont_go(shell, monkeypatch):
    page = Page(shell.ok(SCALE.replace("1025", "2**19 + 257")))
    wanted = page.ask()["wanted"]
    sizes = [len(each) for message, buffers in page.heard for each in buffers]
    assert len(wanted) == 3 and max(sizes + [size for *_, size in wanted]) == 2**20

    assert page_jobs.MAX_BYTES == 64 << 20
    monkeypatch.setattr(page_jobs, "MAX_BYTES", 4 << 20)
    monkeypatch.setattr(page_jobs, "Copy", None)  # the refusal comes before any work
    assert page.ask() is None and not any(buffers for _, buffers in page.heard)
    assert "span 5 MiB, and a run in the page is capped at 4 MiB. Launch" in page.shown


def test_what_lies_between_an_arrays_elements_isnt_sent(xp, shell):
    page = Page(shell.ok(SCALE.replace("scale[", "x = gl.xp.stack([x, -x], 1)[:, 0]\nscale[")))
    page.ask()
    [[sent]] = (buffers for message, buffers in page.heard if message["kind"] == "bytes")
    assert set(np.frombuffer(sent, "f4")) == set(range(1025))


def test_an_array_that_is_updated_in_place_is_sent_as_it_was_and_restored(xp, shell):
    page = Page(shell.ok(SCALE.replace("(x, out, T=256)", "(x, x, T=256)")))
    [storage] = page.ask()["storages"]
    assert storage["updated"] and (TRIPLED / 3).tobytes() in bytes(page.heard[1][1][0])
    assert "Restoring" in page.run(TRIPLED)


ARRAYS = 'x, out = gl.xp.ones(8, "i4"), gl.xp.zeros(8, "i4")\nkernel[2](x, out)'


@pytest.mark.parametrize(
    ("body", "words"),
    [("ct.store(out, (0,), ct.load(x, (0,), (4,)) + ct.bid(0))", "The GPU's answer may vary"),
     ("ct.scatter(out, ct.atomic_add(x, 0, 1), ct.bid(0))", "The order of atomics may decide")],
)  # fmt: skip
def test_an_answer_that_may_vary_gets_the_checkers_note(shell, body, words):
    page = Page(shell.ok(cell(body, ARRAYS)))
    wanted = page.ask()["wanted"]
    right = np.array([3, 1, 1, 1, 1, 1, 1, 1], "i4")  # of `x`, which the order doesn't decide
    shown = page.run(*[right] * len(wanted))
    assert words in shown and "10 µs" in shown and "wrong" not in shown
    assert ("wasn't checked" in shown) == (not wanted)


def test_a_loop_that_a_race_may_prolong_isnt_run(shell):
    body = """\
n = ct.load(out, (0,), ())
while n % 7 != 3:
    n += 1
ct.store(out, (0,), n)"""
    page = Page(shell.ok(cell(body, ARRAYS)))
    assert page.ask() is None and not any(buffers for _, buffers in page.heard)
    assert "might hang" in page.shown and "race" in page.shown


def test_a_loop_that_the_checker_gives_up_on_isnt_run(shell, monkeypatch):
    monkeypatch.setattr("gpulab.backends.cpu.checker.steps.MAX_TURNS", 10)
    body = "n = ct.load(x, (0,), ())\nwhile n < 50:\n    n += 1\nct.store(out, (ct.bid(0),), n)"
    page = Page(shell.ok(cell(body, ARRAYS)))
    assert page.ask() is None and "never ends" in page.shown


def test_an_assertion_that_fails_in_the_page_names_its_line(shell):
    page = Page(shell.ok(SCALE.replace("tile * 3)", 'tile * 3); ct.assert_(tile > 0, "<b>no")')))
    assert "agrees" in page.run(TRIPLED, np.zeros(4, "i4"))
    shown = page.run(TRIPLED, np.array([1, 2, 0, 0], "i4"))
    assert "line 5" in shown and "block (2, 0, 0)" in shown and "&lt;b&gt;no" in shown


def test_what_wgsl_cant_do_is_a_note(shell):
    page = Page(shell.ok(SCALE.replace('"f4"', '"f8"')))
    assert page.ask() is None and "64" in page.shown and "failed with" not in page.shown


def test_a_dropped_snapshot_is_a_note(shell, monkeypatch):
    monkeypatch.setenv("GPULAB_SNAPSHOT_MB", "0")
    page = Page(shell.ok(SCALE))
    assert page.ask() is None and "nothing to send" in page.shown and "capped" in page.shown


def test_the_later_of_two_pages_is_answered(shell):
    page = Page(shell.ok(SCALE))
    assert page.ask("one") and page.ask("two")
    page.say("bytes", (0 * TRIPLED).tobytes(), ticket="one")
    assert "Another page" in page.say("ran", ticket="one", times=TIMES)["text"]
    page.say("bytes", TRIPLED.tobytes(), ticket="two")
    page.say("ran", ticket="two", times=TIMES)
    assert "agrees" in page.shown


def test_an_interrupt_ends_the_pages_wait(shell, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    page = Page(shell.ok(SCALE))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(references, "check_launch", interrupted)
        page.ask()
    assert page.heard[-1][0]["kind"] == "end" and "Interrupted" in page.shown
    assert "agrees" in page.run(TRIPLED)


def test_a_failure_in_the_page_and_a_new_run_of_the_cell_let_go_of_everything(shell):
    before = set(_instances)
    page = Page(shell.ok(SCALE, cell_id="same"))
    page.ask()
    assert page.say("failed") is None and page.box._run is None
    for _ in range(2):
        page.run(TRIPLED)
    page.ask()
    shell.ok("1", cell_id="same")
    assert set(_instances) <= before and page.box._run is None


@pytest.mark.gpu
def test_cuda_cpp_has_neither_wgsl_nor_the_button(shell):
    shell.ok("%%cuda lib\n__global__ void k(float* x) { *x = 1; }")
    [panel] = shell.ok("%%tile\nlib['k'][1, 1](gl.xp.ones(1, 'f4'))").panels
    assert "WGSL" not in open_tab(panel, "Code").languages
    assert not any(isinstance(each, PageBox) for each in open_tab(panel, "Timing").children)
