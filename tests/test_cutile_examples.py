"""The examples in the installed cuTile's docstrings print what they say, on the CPU backend."""

import inspect
import re
import textwrap
from types import SimpleNamespace

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from support import define

import gpulab as gl

DIRECTIVE = re.compile(r"^( *)\.\. (testcode|testoutput)::.*\n((?:\1 +.*\n|\s*?\n)*)", re.M)
ONE_DEVICE = ("kernel_wrapper.py", "setup_only.py")


def documented():
    for name in ct.__all__:
        thing = getattr(ct, name)
        yield name, thing
        if inspect.isclass(thing):
            yield from ((f"{name}.{key}", member) for key, member in vars(thing).items())
    raw = inspect.getmodule(inspect.unwrap(ct.load)).RawArrayMemory
    yield from ((f"RawArrayMemory.{key}", member) for key, member in vars(raw).items())


def examples():
    found = {}
    for name, thing in documented():
        text = thing if name.endswith("__doc__") else getattr(thing, "__doc__", None)
        for number, (_, kind, block) in enumerate(DIRECTIVE.findall(f"{text}\n")):
            body = textwrap.dedent(re.sub(r"(?m)^ *:\w+:.*\n", "", block)).strip("\n")
            if kind == "testcode":
                template = re.search(r":template: (\S+)", block)
                example = SimpleNamespace(code=body, template=template and template[1], output="")
                if example.template in ONE_DEVICE:
                    found.setdefault(body, (f"{name}-{number}", example))
            else:
                example.output = body
    return dict(found.values())


EXAMPLES = examples()


class Tensor(np.ndarray):
    """The few methods of PyTorch's that the examples' host code uses."""

    def to(self, dtype):
        return self.astype(dtype)

    def permute(self, *axes):
        return self.transpose(axes)

    def contiguous(self):
        return self.copy()

    def unique(self):
        return np.unique(self)


def maker(function, takes_sizes=False):
    def make(*args, device=None, dtype=None):
        if takes_sizes and not isinstance(args[0], tuple):
            args = (args,)
        array = function(*args, dtype=dtype)
        return (array.astype("f4") if dtype is None and array.dtype == "f8" else array).view(Tensor)

    return make


TORCH = SimpleNamespace(
    **{name: maker(getattr(np, name), True) for name in ("zeros", "ones", "empty")},
    **{name: maker(getattr(np, name)) for name in ("arange", "full", "full_like")},
    **{name: getattr(np, name) for name in ("int32", "int64", "float32", "float16")},
    **{name: getattr(ml_dtypes, name) for name in ("float8_e4m3fn", "float8_e8m0fnu")},
    tensor=maker(np.array),
    cuda=SimpleNamespace(synchronize=lambda: None, current_stream=lambda: None),
    testing=SimpleNamespace(assert_close=np.testing.assert_allclose),
)


def test_there_are_enough_examples():
    assert len(EXAMPLES) >= 120


@pytest.mark.parametrize("name", EXAMPLES)
def test_prints_its_documented_output(name, capsys):
    example = EXAMPLES[name]
    source = example.code
    if example.template == "kernel_wrapper.py":
        body = textwrap.indent(source, "    ")
        source = f"@ct.kernel\ndef kernel():\n{body}\nct.launch(None, (1,), kernel, ())"
    source = source.replace("ct.launch(", "gl.launch(") + "\n"
    if example.output.startswith("Traceback"):
        parts = example.output.splitlines()[-1].partition(": ")[2].split("...")
        with pytest.raises(gl.CompileError, match=".*".join(map(re.escape, parts))):
            define(source, torch=TORCH, stream=None)
    else:
        define(source, torch=TORCH, stream=None)
        assert capsys.readouterr().out.strip() == example.output.strip()
