"""Whatever happens to the cache, or to a header, the answer is that of a fresh compilation."""

import importlib
import os
import pickle
import resource
import shutil
import sys
from pathlib import Path

import pytest

import gpulab as gl
from gpulab import cache
from gpulab.backends.cuda import linking
from gpulab.callbacks import numba_cache

KERNEL = "\n__global__ void k(int* x) { *x = GAIN; }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULAB_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("#include <gain.h>", ["-I{}"]),
        ("#include <gain.h>", ["--include-path={}"]),
        ("#include <{}/gain.h>", []),
        ('#include "{}/gain.h"', []),
        ('#define FILE "{}/gain.h"\n#include FILE', []),
        ('#inc\\\nlude /**/ "{}/gain.h"', []),
        ("", ["--pre-include={}/gain.h"]),
        ("#include <cuda_fp16.h>", ["-I{}"]),
    ],
)
def test_an_edited_header_is_seen(tmp_path, text, flags):
    (tmp_path / "cuda_fp16.h").write_text('#include "gain.h"')
    modules = []
    for gain in (1111, 2222):
        (tmp_path / "gain.h").write_text(f"#define GAIN {gain}\n")
        options = [flag.format(tmp_path) for flag in flags]
        modules.append(gl.CudaModule(text.format(tmp_path) + KERNEL, options=options))
    assert modules[0].fingerprint != modules[1].fingerprint


def test_the_toolkits_headers_are_cached_and_nothing_is_unpickled(monkeypatch):
    build = lambda: linking.build(
        "#include <cuda_fp16.h>" + KERNEL, options=["-DGAIN=1"], names=["k"]
    )
    first = build()
    monkeypatch.delattr(pickle, "loads")
    monkeypatch.setattr(linking, "nvrtc", None)
    assert vars(build()) == vars(first)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports a cached loop afresh, and gives its answer and whether it came from the cache."""
    (tmp_path / "helper_loop.py").write_text("import numba\ngain = numba.njit(lambda: 2)\n")
    (tmp_path / "cached_loop.py").write_text(
        "from helper_loop import gain\nfrom gpulab.callbacks.numba_cache import njit\n"
        "@njit()\ndef f(x): return gain() * x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def run():
        numba_cache.sources.cache_clear()
        f = importlib.import_module("cached_loop").f
        answer = f(21)
        del sys.modules["cached_loop"], sys.modules["helper_loop"]
        return answer, bool(f.stats.cache_hits)

    return run


def test_numbas_code_lives_in_our_cache_and_follows_its_helpers(run, folder, tmp_path):
    assert [run(), run()] == [(42, False), (42, True)]
    assert list(tmp_path.rglob("*.nb?")) == entries(folder)
    (tmp_path / "helper_loop.py").write_text("import numba\ngain = numba.njit(lambda: 10)\n")
    assert run() == (210, False)


def test_no_loop_uses_numbas_own_cache():
    files = Path(gl.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "cache=True" in file.read_text()] == []


@pytest.mark.parametrize("damage", [lambda b: b[:99], lambda b: b"", lambda b: b[:-9] + bytes(9)])
def test_a_damaged_entry_is_replaced(run, folder, damage):
    run()
    [entry] = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(), run()] == [(42, False), (42, True)]


def test_numbas_code_is_used_only_if_nobody_else_could_write_it(run, folder, monkeypatch):
    run()
    [entry] = entries(folder)
    entry.chmod(0o666)
    assert [run(), run()] == [(42, False), (42, True)]
    entry.parent.chmod(0o770)
    assert run() == (42, False)
    entry.parent.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    assert run() == (42, False)


def test_a_cache_that_is_full_or_cannot_be_made(run, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        cache.store("large", bytes(2 * 10**6))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (cache.load("large"), entries(folder)) == (None, [])
    shutil.rmtree(folder)
    folder.touch()
    assert [run(), run()] == [(42, False)] * 2
    assert gl.CudaModule(KERNEL, options=["-DGAIN=1"]).names == ["k"]


def test_an_entry_answers_only_to_its_own_key(folder):
    cache.store("a", b"data")
    shutil.copy(folder / "a", folder / "b")
    assert (cache.load("a"), cache.load("b")) == (b"data", None)


def test_the_size_limit_covers_numbas_code(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 150)
    cache.store("old", bytes(100), private=True)
    os.utime(*entries(folder), (0, 0))
    cache.store("0new", bytes(100))
    assert entries(folder) == [folder / "0new"]
