"""Drives numba-cuda without a GPU. Every use of its internals is here.

tests/test_numba_internals.py holds each to its meaning.
"""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import carray, farray, types

from gpulab import forking
from gpulab.callbacks import device_math, divisions
from gpulab.callbacks.numba_errors import require_result
from gpulab.callbacks.numba_internals import NumbaTarget, compiled_for, numbers_of
from gpulab.errors import CompileError, Location

# As it loads, numba-cuda reads this name, which NumPy 2.5 has dropped.
with ExitStack() as _loading:
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = np.vstack
        _loading.callback(vars(np).pop, "row_stack")
    from numba import cuda
    from numba.cuda import dispatcher, extending, ufuncs
    from numba.cuda.core import analysis, compiler_lock, errors, rewrites
    from numba.cuda.core import ir as numba_ir
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.descriptor import cuda_target
    from numba.cuda.np import arrayobj, numpy_support, ufunc_db  # noqa: F401

forking.wait_for("numba-cuda", lambda: compiler_lock._numba_cuda_compiler_lock._lock)
forking.wait_for("NVVM", lambda: nvvm._nvvm_lock)

_HOST_CALL = re.compile(r'^declare [^@\n]*@"?(numba_\w+)', re.M)
_WORDS = types.float64, types.int64
TWINS = {carray: numpy_support.carray, farray: numpy_support.farray}


def _as_math(function: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.get_function(function, signature)(builder, values)


def _round(original: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """numba-cuda's round(x, digits) goes through an int64, which a large x overflows."""
    has_no_more = lambda x, digits: abs(x) * 10.0**digits >= 2.0**53
    keep = context.compile_internal(builder, has_no_more, types.boolean(*signature.args), values)
    return builder.select(keep, values[0], original(builder, values))


_ROUNDS = {(round, kind, types.int64): _round for kind in (types.float32, types.float64)}
GPU = NumbaTarget(False, extending.intrinsic, numba_ir, analysis, errors, rewrites)
GPU.mend(divisions.LOOPS, divisions.FUNCTIONS | _ROUNDS)


@cache
def _missing_ufuncs() -> dict[np.ufunc, dict]:
    """numba-cuda lacks most of NumPy's functions of scalars, np.exp and np.sqrt among them."""
    missing, twins = {}, {np.power: math.pow}
    for name in ("exp", "exp2", "expm1", "log1p", "sqrt", "fabs", "fmod", "copysign", "trunc"):
        if hasattr(math, name):
            twins[getattr(np, name)] = getattr(math, name)
    for ufunc in ufunc_db.get_ufuncs() - ufuncs.ufunc_db().keys() - {np.rint}:  # NVVM has no rint
        missing[ufunc] = loops = dict(ufunc_db.get_ufunc_info(ufunc))
        for letter in "fd" if ufunc in twins else "":
            loops[f"{letter * ufunc.nin}->{letter}"] = partial(_as_math, twins[ufunc])
    return missing


def device_function(function: FunctionType) -> Any:
    return cuda.jit(device=True, forceinline=True)(function)


@contextmanager
def _compiling(capability: tuple[int, int]) -> Iterator[None]:
    """Takes numba-cuda's lock, and for that time adds the ufuncs that it lacks.

    It also stands in for the current GPU, which numba-cuda would ask the driver for whenever it
    compiles a helper, its own included.
    """
    with compiler_lock.global_compiler_lock:
        ask, known, missing = dispatcher.get_current_device, ufuncs.ufunc_db(), _missing_ufuncs()
        try:
            dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
            known.update(missing)
            yield
        finally:
            dispatcher.get_current_device = ask
            for ufunc in missing:
                known.pop(ufunc, None)


def compiled(
    function: Any, signature: Any, symbol: str, arch: str, lto: bool, *, storing: bool = False
) -> bytes | str:
    """LTO-IR or PTX of a C function that calls `function`, from `device_function`.

    If `storing`, the signature returns a tuple of `float64` and `int64`, one for each number of the
    function's result. The C function then first takes a `double*` and a `long long*`, stores number
    `n` at `[n]` of one of them, and returns 0.0, or NaN if the function fails.
    """
    capability = divmod(int(arch.removeprefix("sm_")), 10)
    with _compiling(capability):
        found = compiled_for(function, signature.args)
        described = found.fndesc
        inner = _DeviceCallee(
            found.library, described.llvm_func_name, found.signature, described.call_conv
        )
        code = function.py_func.__code__
        definition = Location(code.co_filename, code.co_firstlineno)
        wanted = None if storing else signature.return_type
        require_result(inner.signature.return_type, wanted, definition)
        options = {"opt": 3, **({"gen-lto": None} if lto else {})}
        context = cuda_target.target_context
        if storing:
            inner = _storing(context, inner, signature.return_type, f"{symbol}_storing")
            signature = types.float64(*map(types.CPointer, _WORDS), *signature.args)
        library = context.codegen().create_library(symbol, entry_name=symbol, nvvm_options=options)
        library.add_linking_library(inner.library)
        library.add_ir_module(_c_wrapper(context, inner, signature, symbol, lto))
        library.finalize()
        library.llvm_strs[:] = map(device_math.mended, library.llvm_strs)
        _refuse_host_calls(library, capability, definition)
        return (
            bytes(library.get_ltoir(cc=capability)) if lto else library.get_asm_str(cc=capability)
        )


def try_alone(function: Any, argument_types: tuple, arch: str) -> None:
    """Raises if a plain function, with any types and any result, can't be had on the GPU."""
    capability = divmod(int(arch.removeprefix("sm_")), 10)
    with _compiling(capability):
        library = compiled_for(device_function(function), argument_types).library
        library.get_asm_str(cc=capability)
        if found := _HOST_CALL.search("\n".join(library.llvm_strs)):
            raise CompileError(found[1])


def _refuse_host_calls(library: Any, capability: tuple[int, int], definition: Location) -> None:
    """Some of Numba's code calls its C library, which would fail only in the link."""
    if not any(map(_HOST_CALL.search, library.llvm_strs)):
        return
    # The optimiser may yet find that the call is never made.
    ptx = nvvm.compile_ir(library.llvm_strs, arch="compute_{}{}".format(*capability), opt=3)
    if found := re.search(r"\.extern \.func[^;]*?\bnumba_(\w+)", ptx.decode()):
        raise CompileError(f"`{found[1]}` can't be compiled for the GPU.", definition)


class _DeviceCallee(NamedTuple):
    """A function in `library` that is called as Numba's own are."""

    library: Any
    name: str
    signature: Any
    convention: Any

    def declared_in(self, module: ir.Module) -> ir.Function:
        form = self.convention.get_function_type(self.signature.return_type, self.signature.args)
        return ir.Function(module, form, self.name)


def _storing(context: Any, inner: _DeviceCallee, stored: Any, name: str) -> _DeviceCallee:
    """A function that calls `inner` and stores its result, as `compiled` describes.

    It is written in LLVM IR, since numba-cuda would take as long to compile it from Python as it
    takes for a whole task.
    """
    given, returned, convention = (
        inner.signature.args,
        inner.signature.return_type,
        inner.convention,
    )
    library, module = context.codegen().create_library(name), context.create_module(name)
    signature = types.float64(*map(types.CPointer, _WORDS), *given)
    outer = _DeviceCallee(library, name, signature, convention)
    (function := outer.declared_in(module)).attributes.add("alwaysinline")
    builder = ir.IRBuilder(function.append_basic_block())
    floats, ints, *values = convention.decode_arguments(builder, signature.args, function)
    callee = inner.declared_in(module)
    status, value = convention.call_function(builder, callee, returned, given, values)
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    numbers = zip(numbers_of(builder, returned, value), stored, strict=True)
    for n, ((kind, number), wide) in enumerate(numbers):
        place = builder.gep(floats if wide == types.float64 else ints, [ir.IntType(64)(n)])
        builder.store(context.cast(builder, number, kind, wide), place)
    convention.return_value(builder, ir.DoubleType()(0.0))
    library.add_linking_library(inner.library)
    library.add_ir_module(module)
    library.finalize()
    return outer


def _c_wrapper(
    context: Any, inner: _DeviceCallee, signature: Any, symbol: str, inline: bool
) -> ir.Module:
    """A function with the C ABI that calls `inner`. A float result is NaN if `inner` fails.

    numba-cuda's own C ABI returns a value for `void`, and breaks on a path that can fail.
    """
    module, result = context.create_module(f"{symbol} wrapper"), signature.return_type
    given, returned = inner.signature.args, inner.signature.return_type
    convention, callee = inner.convention, inner.declared_in(module)
    c_result = ir.VoidType() if result == types.void else context.get_data_type(result)
    c_arguments = [context.get_data_type(each) for each in signature.args]
    wrapper = ir.Function(module, ir.FunctionType(c_result, c_arguments), symbol)
    if inline:
        wrapper.attributes.add("alwaysinline")
    for value, each in zip(
        (wrapper.return_value, *wrapper.args), (result, *signature.args), strict=True
    ):
        if each == types.boolean or (isinstance(each, types.Integer) and each.bitwidth < 32):
            value.add_attribute("signext" if getattr(each, "signed", False) else "zeroext")
    builder = ir.IRBuilder(wrapper.append_basic_block())
    models = context.data_model_manager
    values = [
        models[each].from_data(builder, value)
        for value, each in zip(wrapper.args, signature.args, strict=True)
    ]
    if isinstance(given[-1] if given else None, types.BaseTuple):  # the function takes *args
        fixed = len(given) - 1
        values[fixed:] = [context.make_tuple(builder, given[-1], values[fixed:])]
    values += [context.get_constant_null(each) for each in given[len(values) :]]  # its defaults
    status, value = convention.call_function(builder, callee, returned, given, values)
    if result == types.void:
        builder.ret_void()
        return module
    value = models[result].as_data(builder, context.cast(builder, value, returned, result))
    if isinstance(result, types.Float):
        value = builder.select(status.is_error, c_result(float("nan")), value)
    builder.ret(value)
    return module
