"""`gl.cfunc`: one Python function that C++ can call, on the CPU and on the GPU."""

import ctypes
import functools
import inspect
import pickle
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from gpulab.backends.cuda import gpus, images
from gpulab.callbacks import pointers
from gpulab.callbacks.numba_errors import require_result
from gpulab.callbacks.parameters import Parameter
from gpulab.callbacks.python_code import PythonCode, c_type, casting_call, declaration
from gpulab.errors import CompileError, DeviceError, LaunchError
from gpulab.frontend import pickling
from gpulab.runtime import devices
from gpulab.runtime.backend import backend_named
from gpulab.runtime.describing import is_array

_EXAMPLE = 'Write it as @gl.cfunc("float64(float64, CPointer(float64))").'
# The names that Python allows for a function, and C++ doesn't.
_KEYWORDS = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit decltype
    default delete do double dynamic_cast enum explicit export extern false float friend goto inline
    int long main mutable namespace new noexcept not_eq nullptr operator or_eq private protected
    public register reinterpret_cast requires short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw true typedef typeid typename union unsigned using
    virtual void volatile wchar_t xor xor_eq
""".split()  # noqa: SIM905


def cfunc(signature: Any) -> Callable[[Callable[..., Any]], "CFunction"]:
    """A decorator that compiles a Python function, so that C++ can call it on the CPU and on the GPU.

    The function keeps its globals as they stand now. It can't raise, and no index in it is checked.

    Args:
        signature: Numba's, of scalars and pointers, as text or as types.

    Returns:
        The decorator, which gives a `CFunction`. That can be called from Python, linked into a
        `gl.CudaModule`, or passed on by its `cpu_address` or `gpu_address`.

    Example:
        >>> @gl.cfunc("float64(float64, CPointer(float64))")
        ... def line(x, p):
        ...     return p[0] + p[1] * x
        >>> line(3, np.array([1.0, 2.0]))
        7.0
    """
    return functools.partial(CFunction, signature=_parsed(signature))


def default_arch() -> str:
    return gpus.arch_for(devices.host())


class CFunction:
    """A function from `gl.cfunc`, with its globals as they stood when it was decorated.

    Calling it runs the compiled code on the CPU. Its addresses stay valid while it lives.

    Attributes:
        cpu_address: A C function pointer, as a number.
        ctypes: The same as a ctypes object, which `scipy.LowLevelCallable` takes.
        gpu_address: A device function pointer, for kernels compiled with -rdc=true. It needs a GPU.
        ptx, ltoir: The device function as text and as bytes, for the GPU present or else sm_90.
        symbol, declaration: Its name and its declaration in C.
        signature, py_func: Numba's signature, and the Python function.
        python_code: What its code for each side is compiled from.

    Example:
        >>> @gl.cfunc("float64(float64)")
        ... def square(x):
        ...     return x * x
        >>> square.declaration, square.ctypes(3)
        ('double square(double);', 9.0)
    """

    def __init__(self, function: Callable[..., Any], signature: Any) -> None:
        code = self._code = PythonCode(function)
        code.require_arity(len(signature.args))
        code.refuse_exceptions()
        self.signature, self.py_func = signature, code.function
        self.__name__, self.__doc__ = code.name, function.__doc__
        self.symbol = re.sub(r"\W|^(?=\d)", "_", code.name.strip("<>"), flags=re.ASCII)
        self.symbol += "_" * (self.symbol in _KEYWORDS)
        returned = code.return_type(signature.args)
        if signature.return_type == types.void and returned != types.void:
            raise CompileError(f"The function returns {returned}, not void.", code.definition)
        require_result(returned, signature.return_type, code.definition)
        self.python_code = _with_declared_types(code, signature)
        with self.python_code.explaining():
            compile_ = numba.cfunc(signature, error_model="numpy")
            self._cpu = compile_(self.python_code.dispatcher.py_func)
        self._gpu_addresses: dict[int, int] = {}

    @property
    def cpu_address(self) -> int:
        return self._cpu.address

    @functools.cached_property
    def ctypes(self) -> Any:
        """A ctypes function pointer, which `scipy.LowLevelCallable` takes."""
        pointer = self._cpu.ctypes
        pointer.owner = self._cpu
        return pointer

    @property
    def declaration(self) -> str:
        return declaration(self.signature, self.symbol) + ";"

    @property
    def ptx(self) -> str:
        return self.python_code.ptx(self.signature, self.symbol, default_arch())

    @property
    def ltoir(self) -> bytes:
        return self.python_code.ltoir(self.signature, self.symbol, default_arch())

    @property
    def gpu_address(self) -> int:
        """A device function pointer on the current GPU, for kernels compiled with -rdc=true.

        Without that flag, a kernel takes any function pointer for an offset into its own code.
        The stack of the GPU's threads is raised to hold the function, and 1 KiB of the kernel's.
        """
        if reason := devices.why_no_gpu():
            raise DeviceError(f"gpu_address needs a GPU, but {reason}. ptx and ltoir need none.")
        address = self.address_on(device := backend_named("cuda").device().index)
        pointers.make_room(device)
        pointers.at_address[address] = self
        return address

    def address_on(self, device: int) -> int:
        """The address on that GPU. Call `pointers.make_room` before a kernel calls it."""
        if device not in self._gpu_addresses:
            image = self.addressable(gpus.gpu(device).arch)
            self._gpu_addresses[device] = pointers.load(image, device)
        return self._gpu_addresses[device]

    def addressable(self, arch: str) -> images.Image:
        return pointers.addressable(self.python_code, self.signature, arch)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """A pointer is `const` if LLVM has proved that nothing is written through it."""
        entry = rf"^define [^\n]*@\"?{re.escape(self._cpu.native_name)}\"?\((.*)\)[^)\n]*$"
        found = re.search(entry, self._cpu.inspect_llvm(), re.M)
        notes = re.split(r", (?![^(]*\))", found[1]) if found else []
        names = self._code.function.__code__.co_varnames[: self._code.function.__code__.co_argcount]
        return [
            _parameter(
                names[i] if i < len(names) else f"arg{i}",
                each,
                i < len(notes) and bool(re.search(r"\bread(only|none)\b", notes[i])),
            )
            for i, each in enumerate(self.signature.args)
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the compiled code on the CPU. A pointer takes a NumPy array or a ctypes pointer."""
        if kwargs or len(args) != len(self.parameters):
            unnamed = inspect.Parameter.POSITIONAL_OR_KEYWORD
            form = inspect.Signature([inspect.Parameter(p.name, unnamed) for p in self.parameters])
            try:
                args = form.bind(*args, **kwargs).args
            except TypeError as error:
                raise LaunchError(f"{self.__name__}{form}: {error}.") from None
        try:
            return self.ctypes(*map(_host_argument, self.parameters, self.ctypes.argtypes, args))
        except ctypes.ArgumentError as error:
            raise LaunchError(f"{self.declaration[:-1]}: {error}.") from None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return _unpickled, (pickling.dumps(self._code.function), self.signature)

    def __repr__(self) -> str:
        return f"<cfunc {self.declaration[:-1]}>"


def _unpickled(function: bytes, signature: Any) -> CFunction:
    return CFunction(pickle.loads(function), signature)


def _parsed(signature: Any) -> Any:
    given = signature
    if isinstance(signature, str):
        # Numba would evaluate any text, so only its types' names are let through.
        names = {word: getattr(types, word, None) for word in re.findall(r"\w+", signature)}
        for word, value in names.items():
            if not isinstance(value, types.Type) and value is not types.CPointer:
                raise CompileError(
                    f"`{word}` in the signature isn't one of Numba's types. {_EXAMPLE}"
                )
        if "[" in signature:
            raise CompileError(f"C has no array types: take a pointer and a length. {_EXAMPLE}")
        try:
            signature = re.fullmatch(r"[\w\s(),]+", given) and eval(given.strip(), {}, names)
        except (SyntaxError, TypeError, ValueError, AssertionError):
            signature = None
    if not all(hasattr(signature, name) for name in ("return_type", "args")):
        shown = "missing" if inspect.isfunction(given) else repr(given)
        raise CompileError(f"The signature is {shown}. {_EXAMPLE}")
    for each in (signature.return_type, *signature.args):
        c_type(each)
    if types.void in signature.args:
        raise CompileError('A parameter can\'t be void. For none, write "float64()".')
    return signature


def _with_declared_types(code: PythonCode, signature: Any) -> PythonCode:
    """Casts the arguments and the result, so that the types also hold for a compiled caller."""
    names = [f"a{i}" for i in range(len(signature.args))]
    body, casts = casting_call(names, signature)
    return code.adapted(", ".join(names), body, **casts)


def _parameter(name: str, numba_type: Any, const: bool) -> Parameter:
    pointer = isinstance(numba_type, types.CPointer) or numba_type == types.voidptr
    element = getattr(numba_type, "dtype", numba_type)
    if not isinstance(element, types.Number | types.Boolean):
        return Parameter(name, "void", 1, 1, True, const)
    dtype = np.dtype(str(element))
    kind, size = dtype.name.rstrip("0123456789"), dtype.itemsize
    return Parameter(name, kind, size, size, pointer, pointer and const)


def _host_argument(parameter: Parameter, ctype: Any, value: Any) -> Any:
    if not parameter.pointer:
        return parameter.scalar(value).item()
    if not is_array(value):
        return value
    array = parameter.array(value)
    array.device.require_xp("A gl.cfunc")
    if array.device is not devices.host():
        raise parameter.refusal("an array on the GPU", "A call from Python runs on the CPU.")
    return ctypes.cast(array.address, ctype)
