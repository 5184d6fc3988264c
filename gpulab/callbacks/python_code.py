"""Compiles a plain Python function and its plain helpers, for the CPU and for the GPU.

    code = code_of(function)                       # the same object until a global changes
    result = code.return_type((float64, int64))    # Numba's types; compiles for the CPU
    code.dispatcher                                # callable from Python and from Numba code
    code.ltoir(result(float64, int64), "task_0")   # defines `declaration(signature, "task_0")`

Nothing here needs a GPU. Division by zero follows NumPy on both sides.
"""

import dis
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from gpulab.backends.cuda import architectures
from gpulab.callbacks import divisions, numba_internals
from gpulab.callbacks.numba_errors import explained, require_result
from gpulab.callbacks.numpy_calls import LacksOnGpu, numpy_calls
from gpulab.errors import CompileError, Location
from gpulab.frontend.freezing import Frozen

_MAX_RECENT = 256
_CPU_ONLY = "Use Python's own function or math's, or write it out."
_NO_RANDOM = "Draw the numbers beforehand, and pass them in."
_C_SCALARS = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    "none": "void",
    "void*": "void*",
}

numba_internals.CPU.mend(divisions.LOOPS, divisions.FUNCTIONS)


def numba_target(*, gpu: bool) -> numba_internals.NumbaTarget:
    """Only the GPU's loads numba-cuda."""
    return import_module("gpulab.callbacks.device_code").GPU if gpu else numba_internals.CPU


def c_type(numba_type: Any) -> str:
    """The C name of a scalar, a pointer or `void`. Any other type is a CompileError."""
    if isinstance(numba_type, numba.types.CPointer):
        return c_type(numba_type.dtype) + "*"
    if str(numba_type) not in _C_SCALARS:
        raise CompileError(
            f"C has no type for {numba_type}. Use a bool, an integer, float32, float64, "
            "or a CPointer to one."
        )
    return _C_SCALARS[str(numba_type)]


def declaration(signature: Any, symbol: str) -> str:
    """As `double f(double, int)`. CUDA C++ needs `extern "C" __device__` before it."""
    return f"{c_type(signature.return_type)} {symbol}({', '.join(map(c_type, signature.args))})"


def casting_call(names: Sequence[str], signature: Any) -> tuple[str, dict[str, Any]]:
    """The source of `f(names)` with the signature's casts, and the types that this source names."""
    casts = {}

    def cast(expression: str, to: Any) -> str:
        if not isinstance(to, numba.types.Number | numba.types.Boolean):
            return expression
        casts[f"to_{to}"] = np.dtype(str(to)).type
        return f"to_{to}({expression})"

    return cast(f"f({', '.join(map(cast, names, signature.args))})", signature.return_type), casts


def plain_function(function: Any) -> FunctionType:
    """The Python function itself, also from under Numba's decorators or `gl.cfunc`."""
    function = getattr(function, "py_func", function)
    if not isinstance(function, FunctionType):
        raise CompileError(
            f"Expected a Python function, not a {type(function).__name__}. "
            "Write one with def or lambda."
        )
    return function


class PythonCode:
    """A function as its globals and helpers stand now. Later changes to them don't reach it.

    If it comes from `earlier` code, its global arrays are as they stood for that.
    """

    stores_results = False  # see `storing` in `device_code.compiled`

    def __init__(self, function: Callable[..., Any], earlier: "PythonCode | None" = None) -> None:
        function = plain_function(function)
        self.name = function.__name__
        self.definition = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.frozen = Frozen(function)
        self.function = self.frozen.function
        # Each global or default array, by its id, with the copy that the compiled code uses.
        self._arrays: dict[int, tuple[np.ndarray, np.ndarray]] = (
            dict(earlier._arrays) if earlier else {}
        )
        self.functions = self.frozen.functions  # with those of any PythonCode that it calls
        self.interpreted = self._decorated(lambda copy: copy, {})
        self._made: dict[tuple, Any] = {}

    @property
    def python_code(self) -> "PythonCode":
        """Compiled code may call any object that has this attribute."""
        return self

    def adapted(self, parameters: str, expression: str, **names: Any) -> "PythonCode":
        """A function of `parameters` that returns `expression`, in which `f` is this one."""
        function = eval(f"lambda {parameters}: {expression}", {"f": self, **names})
        where = {"co_filename": self.definition.file, "co_firstlineno": self.definition.line}
        function.__code__ = function.__code__.replace(**where)
        function.__name__ = self.name
        return PythonCode(function)

    def stale(self) -> bool:
        """Whether a global or a helper has been rebound since, or a global array has changed."""
        changed = (now.tobytes() != then.tobytes() for now, then in self._arrays.values())
        return self.frozen.stale() or any(changed)

    @cached_property
    def dispatcher(self) -> Any:
        """The function under `numba.njit`. It releases the GIL."""
        return self._decorated(self._jitted, {})

    def _jitted(self, function: FunctionType, **options: Any) -> Any:
        return numba.njit(error_model="numpy", nogil=True, **options)(function)

    def return_type(self, argument_types: Sequence[Any]) -> Any:
        """Compiles `dispatcher` for these Numba types, and gives the type that it returns."""
        self.require_arity(len(argument_types))
        with self.explaining():
            compiled = numba_internals.compiled_for(self.dispatcher, argument_types)
        found = compiled.signature.return_type
        require_result(found, None, self.definition)
        return numba.types.unliteral(found)

    def ltoir(self, signature: Any, symbol: str, arch: str = architectures.DEFAULT) -> bytes:
        """LTO-IR of a device function `symbol` with the C ABI, which the linker always inlines.

        `signature` is Numba's, of scalars and pointers. The result is cast to its return type.
        """
        return self._for_gpu(signature, symbol, arch, True)

    def ptx(self, signature: Any, symbol: str, arch: str = architectures.DEFAULT) -> str:
        """The same function as `ltoir`, as relocatable PTX."""
        return self._for_gpu(signature, symbol, arch, False)

    def explaining(self) -> Any:
        """A context in which Numba's errors become CompileErrors at the user's line."""
        return explained(self.functions, self.definition)

    def require_arity(self, count: int, cure: str = "") -> None:
        code = self.function.__code__
        least = code.co_argcount - len(self.function.__defaults__ or ())
        if count < least or (count > code.co_argcount and not code.co_flags & 4):  # 4: *args
            names = ", ".join(code.co_varnames[: code.co_argcount])
            raise CompileError(
                f"{self.name}({names}) is given {count} argument{'s' * (count != 1)}.{cure}",
                self.definition,
            )

    def refuse_exceptions(self) -> None:
        for function in self.functions:
            for instruction in dis.get_instructions(function):
                if instruction.opname == "RAISE_VARARGS":
                    line = instruction.positions and instruction.positions.lineno
                    raise CompileError(
                        "`raise` and `assert` can't reach a caller in C++. Return NaN or a code.",
                        Location(function.__code__.co_filename, line or self.definition.line),
                    )

    def _for_gpu(self, signature: Any, symbol: str, arch: str, lto: bool) -> Any:
        from gpulab.callbacks import device_code

        key = signature.return_type, signature.args, symbol, arch, lto
        if key not in self._made:
            self.require_arity(len(signature.args))
            self.refuse_exceptions()
            target = architectures.architecture(arch).name
            try:
                with self.explaining():
                    if ("device",) not in self._made:
                        self._made["device",] = self._decorated(
                            device_code.device_function, device_code.TWINS
                        )
                    function = self._made["device",]
                    self._made[key] = device_code.compiled(
                        function, signature, symbol, target, lto, storing=self.stores_results
                    )
            except CompileError as error:
                raise self._numpy_fault(signature, target) or error from None
        return self._made[key]

    def _numpy_fault(self, signature: Any, arch: str) -> CompileError | None:
        """Tries each NumPy function alone, with the types that it gets on the CPU."""
        from gpulab.callbacks import device_code

        try:
            self.return_type(signature.args)
        except CompileError:
            return None
        for call in numpy_calls(self.dispatcher):
            try:
                with self.explaining():
                    device_code.try_alone(call.alone, call.types, arch)
            except CompileError as error:
                cure = error.message if "Loop over" in error.message else _CPU_ONLY
                cure = _NO_RANDOM if "random." in call.name else cure
                return LacksOnGpu(
                    f"`{call.name}` can't be compiled for the GPU. {cure}", call.location
                )
        return None

    def _held(self, value: Any) -> Any:
        """The value, with each array replaced by the copy that `stale` compares it with."""
        if type(value) is tuple:
            return tuple(map(self._held, value))
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise CompileError(
                f"{self.name} uses a masked array, and compiled code can't see a mask. "
                "Use .compressed() or .filled(value) outside the function.",
                self.definition,
            )
        if isinstance(value, np.ndarray):
            return self._arrays.setdefault(id(value), (value, np.array(value, order="C")))[1]
        return value

    def _decorated(self, decorate: Callable[[FunctionType], Any], twins: Mapping[Any, Any]) -> Any:
        """Fresh copies of the function and its helpers, each decorated and calling the others.

        `twins` maps functions of Numba's to those that take their place on this target.
        """
        copies = {}
        for old in self.frozen.functions:
            cells = tuple(CellType() for _ in old.__closure__ or ())
            defaults = self._held(old.__defaults__)  # Numba reads them when it decorates
            copies[old] = FunctionType(old.__code__, {}, old.__name__, defaults, cells)
            copies[old].__module__ = old.__module__
            if keywords := old.__kwdefaults__:
                copies[old].__kwdefaults__ = {name: self._held(x) for name, x in keywords.items()}
            numba_internals.claim(copies[old])
        decorated = {**twins, **{old: decorate(new) for old, new in copies.items()}}

        def swapped(value: Any) -> Any:
            if isinstance(value, FunctionType):
                return decorated.get(value, value)
            if type(value) is tuple:
                return tuple(map(swapped, value))
            if isinstance(value, ModuleType):
                if value.__name__.endswith("(frozen)"):
                    module = ModuleType(value.__name__)
                    vars(module).update({k: swapped(v) for k, v in vars(value).items()})
                    return module
            elif isinstance(inner := getattr(value, "python_code", None), PythonCode):
                self.functions += [f for f in inner.functions if f not in self.functions]
                return inner._decorated(decorate, twins)
            return self._held(value)

        for old, new in copies.items():
            new.__globals__.update({k: swapped(v) for k, v in old.__globals__.items()})
            for source, cell in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
                with suppress(ValueError):  # it has no value yet, which Numba reports
                    cell.cell_contents = swapped(source.cell_contents)
        return decorated[self.function]


def _surroundings(function: FunctionType) -> list[Any]:
    values = [function.__globals__, *(function.__defaults__ or ())]
    values += (function.__kwdefaults__ or {}).values()
    with suppress(ValueError):
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    return values


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float) and repr(a) == repr(b))


_recent: list[tuple[CodeType, list[Any], PythonCode]] = []


def code_of(function: Callable[..., Any]) -> PythonCode:
    """The function with today's globals. What was compiled is reused while they stay the same.

    That also holds for a lambda that a loop makes again and again.
    """
    if isinstance(own := getattr(function, "python_code", None), PythonCode):
        return own
    function = plain_function(function)
    values = _surroundings(function)
    for body, known, code in reversed(_recent):
        if body is function.__code__ and len(known) == len(values):  # noqa: SIM102
            if all(map(_same, known, values)) and not code.stale():
                return code
    _recent.append((function.__code__, values, code := PythonCode(function)))
    del _recent[:-_MAX_RECENT]
    return code
