"""An op is a function with the types of its arguments. Each is compiled once, for all its tasks."""

import dis
import inspect
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache as memoize
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from numba import types

from gpulab import cache
from gpulab.callbacks import identities, numba_cache, numba_internals
from gpulab.callbacks.numpy_calls import LacksOnGpu
from gpulab.callbacks.python_code import PythonCode, code_of
from gpulab.callbacks.unjitting import without_jit
from gpulab.errors import CompileError, Location
from gpulab.frontend.freezing import code_objects
from gpulab.graphs.functions import batch_code, rewriting
from gpulab.graphs.functions.arrays import ArrayKind
from gpulab.graphs.functions.values import BOOL, FLOAT, INT, as_tuples, is_nested, leaves, mapped

MAX_ARGUMENT_WORDS = 32
MAX_RESULT_WORDS = 16

_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# These sources of gpulab's shape a task's code, so they are part of its key in the cache.
_SOURCES = [
    numba_cache.sources(Path(inspect.getfile(each)).parent) for each in (identities, rewriting)
]
_NUMBA_TYPES = {FLOAT: types.float64, INT: types.int64, BOOL: types.boolean}
_RECURSION_ON_GPU = (
    "there a recursive function must call itself directly, and with variables of the types that it "
    "was given. Write it so, or as a loop."
)
# The operators that a long list takes. The guard of a subscript calls `index`.
_FOR_LISTS = {"contains", "getitem", "is_", "is_not", "index"}
_SLOW_NAMES = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "hypot", "fmod", "gcd"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "gamma", "lgamma", "mod", "floordiv"),
}


def resolved(function: Callable[..., Any]) -> Any:
    """A Python function as its code with today's globals. A builtin stays as it is."""
    inner = getattr(function, "py_func", function)
    return without_jit(code_of(function)) if inspect.isfunction(inner) else function


class _InnerCall(PythonCode):
    """Only compiled code calls it, so it needs no wrappers, which would be most of its code."""

    def _jitted(self, function: FunctionType, **options: Any) -> Any:
        if function.__code__ is self.function.__code__:
            options |= numba_internals.NOT_FOR_PYTHON
        return super()._jitted(function, **options)


class _GpuTask(PythonCode):
    """Its signatures give the types that its results are stored as."""

    stores_results = True

    def refuse_exceptions(self) -> None:
        """A task may raise: the kernel sees that, and ends the run."""


class TaskOp:
    """`function` comes from `resolved`. `arguments` holds a kind, or a tuple of them, for each.

    A kind is that of a number, or an `ArrayKind`.
    """

    def __init__(self, function: Any, arguments: tuple, names: tuple[str, ...]) -> None:
        self.function, self.arguments, self.names = function, arguments, names
        self.arrays = [kind for kind in leaves(arguments) if isinstance(kind, ArrayKind)]
        self.reads = [word for kind in leaves(arguments) for word in _words(kind)]
        if len(self.reads) > MAX_ARGUMENT_WORDS:
            raise CompileError(
                f"it is given {len(self.reads):,} numbers, and a task may take "
                f"{MAX_ARGUMENT_WORDS}. Pass more in a list of numbers, or of equally long tuples."
            )
        self._parameters = [f"a{number}" for number in range(len(self.reads))]
        self._call = self._wrapped()
        self._task = rewriting.Task(_codes(self._call))
        self._key = self._identify()
        facts = self._facts()
        self.result = as_tuples(facts["result"])
        self.writes: list[str] = leaves(self.result)
        code = [each for code in self._task.codes for each in dis.get_instructions(code)]
        self.recursive = self._task.recursive
        self.loops = self.recursive or any("JUMP_BACKWARD" in each.opname for each in code)
        self.may_fail = self.loops or facts["may_raise"]
        self.may_be_long = self.loops or facts["may_allocate"] or bool(self.arrays)
        named = [each.argrepr.removeprefix("NULL + ") for each in code]
        named.append(getattr(function, "__name__", ""))
        slow = sum(name in _SLOW_NAMES or name in ("**", "%", "//") for name in named)
        # A guess at the nanoseconds that a CPU spends inside one call.
        self.work_ns = (0.03 * len(code) + 8 * slow) * (50 if self.loops else 1)
        self._ltoir: dict[tuple[str, str], bytes] = {}

    def _identify(self) -> str | None:
        """A hash of all that its code depends on, or None if that isn't known."""
        own = identities.identity(self.function)
        return own and cache.key("task", own, self.arguments, self.names, _SOURCES)

    @property
    def key(self) -> str | None:
        """For the cache. There is none if it holds addresses, or if what it uses has changed."""
        return self._key if self._key and self._key == self._identify() else None

    def _facts(self) -> dict[str, Any]:
        """What Numba finds out about it."""
        entry = cache.key(self._key, "facts")
        if self._key and (stored := cache.load(entry, private=True)):
            return json.loads(stored)
        facts = {
            "result": _form(self._compiled.signature.return_type),
            "may_raise": numba_internals.may_raise(self._call.dispatcher),
            "may_allocate": numba_internals.may_allocate(self._call.dispatcher),
        }
        if self.key:
            cache.store(entry, json.dumps(facts).encode(), private=True)
        return facts

    @cached_property
    def _compiled(self) -> Any:
        """Numba's function for the CPU. With all else in the cache, it is never asked for."""
        kinds = [_NUMBA_TYPES[kind] for kind in self.reads]
        with self._compiling(gpu=False):
            returned = self._call.return_type(kinds)
            if any(kind.listed for kind in self.arrays):
                _refuse_operators_on_lists(self._call)
            result = _form(returned)
        if not 0 < (count := len(leaves(result))) <= MAX_RESULT_WORDS:
            raise CompileError(
                f"it returns {count} numbers, and a task may return 1 to {MAX_RESULT_WORDS}."
            )
        compiled = numba_internals.compiled_for(self._call.dispatcher, kinds)
        # The guard of a recursion holds addresses too.
        if self._task.recursive or not numba_internals.CompiledCallee(compiled).portable:
            self._key = None
        return compiled

    def _loop(self, *, one_lane: bool) -> batch_code.BatchCode:
        entry = cache.key(self._key, "loop", one_lane)
        code = self._key and cache.load(entry, private=True)
        if not (code and batch_code.can_load(code)):
            code = batch_code.written(self._compiled, self.reads, self.writes, one_lane=one_lane)
            if self.key:
                cache.store(entry, code, private=True)
        return batch_code.BatchCode(code)

    def split(
        self, scalars: Sequence[Any], array: Callable[[ArrayKind, list], Any]
    ) -> tuple[tuple, dict[str, Any]]:
        """The positional and keyword arguments that these scalars make up.

        `array(kind, words)` makes an argument that is an array, from its address and lengths.
        """
        rest = iter(scalars)

        def taken(kind: Any) -> Any:
            own = list(islice(rest, len(_words(kind))))
            return array(kind, own) if isinstance(kind, ArrayKind) else own[0]

        given, count = mapped(taken, self.arguments), len(self.arguments) - len(self.names)
        return given[:count], dict(zip(self.names, given[count:], strict=True))

    def _wrapped(self) -> PythonCode:
        """The function with scalars for parameters."""
        views = {}

        def view(kind: ArrayKind, words: list[str]) -> str:
            views[name := f"view_{words[0]}"] = numba_internals.array_at(_array_type(kind))
            return f"{name}({words[0]}, {_source(words[1:])})"

        args, keywords = self.split(self._parameters, view)
        plain, defaults = getattr(self.function, "function", self.function), dict[str, Any]()
        _require_arguments(plain, args, keywords)
        function = self.function
        if isinstance(function, PythonCode) and list(args) == self._parameters:
            code = plain.__code__
            more = keywords or code.co_kwonlyargcount or code.co_flags & _STARRED
            # A wrapper doubles the time to compile. Without one, a helper couldn't call back:
            # Numba finds a function under way only if it has its caller's options.
            if len(args) == code.co_argcount and not more and len(function.functions) == 1:
                return _InnerCall(plain, function)
        if isinstance(function, PythonCode) and plain.__code__.co_kwonlyargcount:
            bound = inspect.signature(plain).bind(*args, **keywords).arguments
            function, defaults = _without_keyword_only(function)
            args, keywords = (), {name: f"default_{name}" for name in defaults} | bound
        listed = [*map(_source, args), *(f"{k}={_source(v)}" for k, v in keywords.items())]
        source = f"def call({', '.join(self._parameters)}): return f({', '.join(listed)})"
        names = {f"default_{name}": value for name, value in defaults.items()}
        return _InnerCall(_defined(source, "call", f=function, **names, **views))

    @contextmanager
    def _compiling(self, *, gpu: bool) -> Iterator[None]:
        """Errors point at the user's lines, never at a wrapper's."""
        try:
            with rewriting.rewritten(self._task, gpu=gpu):
                yield
        except CompileError as error:
            if not isinstance(self.function, PythonCode):
                raise CompileError(
                    self._why_not(gpu) if error.__context__ else error.message
                ) from None
            if "insert_unresolved_ref" in error.message:
                raise CompileError(_RECURSION_ON_GPU, self.function.definition) from None
            if error.__context__ is None or isinstance(error, LacksOnGpu):
                files = {code.co_filename for code in _codes(self.function)}
                own = error.location if error.location and error.location.file in files else None
                raise CompileError(error.message, own or self.function.definition) from None
            with self.function.explaining():
                raise error.__context__ from None

    def _why_not(self, gpu: bool) -> str:
        """For a function that has no source of its own to point at."""
        module = getattr(self.function, "__module__", None)
        if not hasattr(self.function, "__name__") or inspect.ismethod(self.function):
            return "it is an object or a method. Write it as a plain Python function."
        name = self.function.__name__
        if module not in (None, "builtins"):
            name = f"{module.lstrip('_')}.{name}"
        given = ", ".join(
            f"a list of {len(each)}" if is_nested(each) else str(each) for each in self.arguments
        )
        return (
            f"Numba has no `{name}` for ({given}){' on the GPU' * gpu}. "
            "Write it as a plain Python function, with math and loops."
        )

    @cached_property
    def cpu_loop(self) -> batch_code.BatchCode:
        """For one lane. A plan that stays on the GPU never asks for it."""
        return self._loop(one_lane=True)

    @cached_property
    def cpu_loop_of_lanes(self) -> batch_code.BatchCode:
        return self._loop(one_lane=False)

    def ltoir(self, symbol: str, arch: str) -> bytes:
        """The GPU's code: `double symbol(double* out, long long* out, arguments...)`.

        Both pointers lead to the same results. It returns 0 unless the task raised.
        """
        if self._task.mutually_recursive:
            raise CompileError(_RECURSION_ON_GPU, self.function.definition)
        if (symbol, arch) not in self._ltoir:
            words = types.Tuple([types.float64 if k == FLOAT else types.int64 for k in self.writes])
            signature = words(*(_NUMBA_TYPES[kind] for kind in self.reads))
            with self._compiling(gpu=True):
                self._ltoir[symbol, arch] = self._gpu_task.ltoir(signature, symbol, arch)
        return self._ltoir[symbol, arch]

    @cached_property
    def _gpu_task(self) -> PythonCode:
        """A copy: after an error it is compiled for the CPU as well, there without its guards."""
        return _GpuTask(self._call.function, self._call)


op_of = lru_cache(maxsize=2048)(TaskOp)


@memoize
def reduction(symbol: str, count: int, *, leading: bool) -> PythonCode:
    """`symbol` is an operator, "min", "max", "any" or "all". The order is left to right.

    Python's `min` and `max` keep a NaN only if it is the first item of all, so a group that isn't
    `leading` passes over one.
    """
    names, steps = [f"a{number}" for number in range(count)], ""
    if symbol in ("min", "max"):
        step = f"{symbol}(a0, {{0}})" + " if a0 == a0 else {0}" * (not leading)
        steps, body = "".join(f"a0 = {step.format(name)}; " for name in names[1:]), "a0"
    elif symbol in ("any", "all"):
        body = (" | " if symbol == "any" else " & ").join(f"({name} != 0)" for name in names)
    else:
        body = f" {symbol} ".join(names)
    return PythonCode(_defined(f"def reduce({', '.join(names)}): {steps}return {body}", "reduce"))


@memoize
def packing(dtype: str, count: int) -> PythonCode:
    """Writes items into a long list, `at` bytes into the lists' room. It returns where it began."""
    names, size = [f"a{number}" for number in range(count)], np.dtype(dtype).itemsize
    stores = "".join(f"store(room + at + {n * size}, cast({a})); " for n, a in enumerate(names))
    source = f"def pack(room, at, {', '.join(names)}): {stores}return room + at"
    cast = np.dtype(dtype).type
    return PythonCode(_defined(source, "pack", store=numba_internals.store_at, cast=cast))


@memoize
def joining(count: int) -> PythonCode:
    """Waits for the parts of a long list, and returns the first one's address."""
    names = ", ".join(f"a{number}" for number in range(count))
    return PythonCode(_defined(f"def join({names}): return a0", "join"))


def _words(kind: Any) -> list[str]:
    return [INT] * (1 + kind.ndim) if isinstance(kind, ArrayKind) else [kind]


def _array_type(kind: ArrayKind) -> Any:
    dtype = numba.from_dtype(np.dtype(kind.dtype))
    if kind.listed:
        return numba_internals.ListedArray(dtype, kind.ndim)
    return types.Array(dtype, kind.ndim, "C", readonly=True)


def _name_of(function: Any) -> str:
    """A stand-in from `arithmetic` has the name of the function that it replaces."""
    return getattr(function, "__name__", "")


def _refuse_operators_on_lists(code: PythonCode) -> None:
    """Python would join or compare whole lists, where an array works on each item."""
    calls = numba_internals.typed_calls(code.dispatcher, set())
    named = (call for call in calls if _name_of(call.callee) in {*operator.__all__, "bool"})
    for call in (*numba_internals.typed_operators(code.dispatcher, set()), *named):
        listed = any(isinstance(kind, numba_internals.ListedArray) for kind in call.kinds)
        if listed and _name_of(call.callee) not in _FOR_LISTS:
            raise CompileError(
                "a long list takes no operator but `in` and a subscript, and has no truth value. "
                "Use its length, or loop over its items.",
                Location(call.file, call.line),
            )


def _defined(source: str, name: str, **namespace: Any) -> Any:
    namespace["__name__"] = "gpulab_tasks"
    exec(compile(source, "<gpulab task>", "exec"), namespace)
    return namespace[name]


def _require_arguments(function: Any, args: tuple, keywords: dict[str, Any]) -> None:
    for name in keywords:
        if not (isinstance(name, str) and name.isidentifier()):
            raise CompileError(f"{name!r} can't be the name of a keyword argument.")
    with suppress(ValueError):  # some builtins have no signature
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
        except TypeError as error:
            count = len(args) + len(keywords)
            raise CompileError(
                f"it is given {count} argument{'s' * (count != 1)}: {error}."
            ) from None


def _without_keyword_only(original: PythonCode) -> tuple[PythonCode, dict[str, Any]]:
    """Numba can't call a function with such parameters. Gives one with plain ones, and the defaults."""
    function = original.function
    code, parameters = function.__code__, inspect.signature(function).parameters
    count = code.co_argcount + code.co_kwonlyargcount
    code = code.replace(co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0)
    plain = FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)
    return PythonCode(plain, original), {
        k: p.default for k, p in parameters.items() if p.default is not p.empty
    }


def _source(value: Any) -> str:
    return f"({''.join(f'{_source(item)}, ' for item in value)})" if is_nested(value) else value


def _form(numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        return tuple(map(_form, numba_type))
    for family, kind in ((types.Boolean, BOOL), (types.Integer, INT), (types.Float, FLOAT)):
        if isinstance(numba_type, family):
            return kind
    given = "nothing" if numba_type == types.none else numba_type
    raise CompileError(f"it returns {given}. A task returns a float, an int, a bool or a tuple.")


def _codes(code: PythonCode) -> list[CodeType]:
    """Of the function, its helpers and the functions that are defined inside them."""
    return [body for function in code.functions for body in code_objects(function.__code__)]
