"""Every use of Numba's and llvmlite's internals. tests/test_numba_internals.py holds each to its meaning.

Here a `context` and a `builder` are those that an intrinsic is lowered with, a `kind` is a type of
Numba's, and a `value` is LLVM's.
"""

import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding
from llvmlite import ir as llvm
from llvmlite.binding import ffi
from numba import config, types
from numba.core import (
    analysis,
    caching,
    compiler,
    compiler_lock,
    errors,
    imputils,
    ir,
    rewrites,
    serialize,
)
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.experimental.jitclass.base import JitClassType
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import extents_may_overlap, get_array_memory_extents
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from gpulab import forking

forking.wait_for("Numba", lambda: compiler_lock.global_compiler_lock._lock)
forking.wait_for("LLVM", lambda: ffi.lib._lock._lock)

# Options of `numba.njit`.
UNCOUNTED: dict[str, Any] = {"_nrt": False}  # it counts no references, so it can make no array
NOT_FOR_PYTHON = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # only Numba code calls it

_NUMBAS_FOLDER = os.path.dirname(numba.__file__) + os.sep
_OURS = "__gpulab_compiles__"
_COMPILED_APART = {
    DUFunc: "vectorize",
    GUFunc: "guvectorize",
    CFunc: "cfunc",
    StencilFunc: "stencil",
    JitClassType: "experimental.jitclass",
}


def claim(function: FunctionType) -> None:
    """Marks the function as gpulab's, so that `NumbaTarget.mend` applies to it.

    The mark is put in its globals, so those must be a copy, and all that share them are marked too.
    """
    function.__globals__[_OURS] = True


def is_claimed(function: Any) -> bool:
    return _OURS in getattr(function, "__globals__", ())


@dataclass(frozen=True)
class NumbaTarget:
    """The CPU or the GPU. numba-cuda has its own copy of each of these parts of Numba."""

    on_cpu: bool
    intrinsic: Callable[..., Any]
    ir: Any
    _analysis: Any
    _errors: Any
    _rewrites: Any

    def rewrite(self, choose: Callable[[FunctionType, Any], Callable[[Any], Any] | None]) -> None:
        """`choose` sees each function that the process compiles, and its IR, which has no types yet.

        For one that it wants, it gives what turns each block of the IR into a new one.
        """
        self._before_typing(lambda state: choose(state.func_ir.func_id.func, state.func_ir))

    def mend(self, loops: Mapping[np.ufunc, dict], functions: Mapping[tuple, Callable]) -> None:
        """Changes what operations mean in the functions that were claimed, and in no others.

        `loops` has lowerings by a ufunc's letters, as "dd->d". `functions` has them by a function and
        its arguments' types, and those first take Numba's own, as `original(builder, values)`.
        """
        subroutines: dict = {}  # Numba's own are shared by all who use the same context

        @cache
        def mended(usual: type) -> type:
            class MendedContext(usual):
                def get_ufunc_info(self, ufunc: np.ufunc) -> dict:
                    return super().get_ufunc_info(ufunc) | loops.get(ufunc, {})

                def get_function(self, function: Any, signature: Any, **retry: Any) -> Any:
                    original = super().get_function(function, signature, **retry)
                    ours = functions.get(
                        (getattr(function, "typing_key", function), *signature.args)
                    )
                    if retry or not ours:
                        return original
                    return lambda builder, values, loc=None: ours(
                        original, self, builder, signature, values
                    )

            return MendedContext

        def choose(state: Any) -> None:
            # A compilation lowers its array expressions with its own context, and its callees with
            # theirs. A function that is only read, to be inlined, may have none.
            context = state.targetctx
            claimed = is_claimed(state.func_ir.func_id.func)
            if claimed and context and context.cached_internal_func is not subroutines:
                state.targetctx = context.subtarget(cached_internal_func=subroutines)
                state.targetctx.__class__ = mended(context.__class__)

        self._before_typing(choose)

    def _before_typing(self, choose: Callable[[Any], Any]) -> None:
        @self._rewrites.register_rewrite("before-inference")
        class Rewrite(self._rewrites.Rewrite):  # type: ignore[name-defined]
            def __init__(self, state: Any) -> None:
                super().__init__(state)
                self.rewrite = choose(state)
                self.pending = set(state.func_ir.blocks.values() if self.rewrite else ())

            def match(self, _: Any, block: Any, *__: Any) -> bool:
                self.block = block
                return block in self.pending

            def apply(self) -> Any:
                self.pending.remove(self.block)
                return self.rewrite(self.block)

    def loop_headers(self, function_ir: Any) -> set[Any]:
        """The blocks that each turn of a loop begins with."""
        blocks = function_ir.blocks
        return {blocks[label] for label in self._analysis.compute_cfg_from_blocks(blocks).loops()}

    def read_before_set(self, function_ir: Any) -> set[str]:
        """The variables that some path from the function's start reads before it sets them."""
        flow = self._analysis.compute_cfg_from_blocks(function_ir.blocks)
        variables = self._analysis.compute_use_defs(function_ir.blocks)
        needed = {label: set(names) for label, names in variables.usemap.items()}
        pending = set(needed)
        while pending:
            label = pending.pop()
            for before, _ in flow.predecessors(label):
                if more := needed[label] - variables.defmap[before] - needed[before]:
                    needed[before] |= more
                    pending.add(before)
        return needed[flow.entry_point()]

    def line_being_lowered(self) -> tuple[str, int] | None:
        """The file and the line's number. Read it before compiling a subroutine changes it."""
        loc = self._errors.loc_info.get("loc")
        return loc and (loc.filename, loc.line)

    def fail(self, context: Any, builder: Any, error: type[Exception], args: tuple | None) -> None:
        """Emits code that leaves the function and its callers. Only the CPU reports the error."""
        if self.on_cpu:
            context.call_conv.return_user_exc(builder, error, args)
        else:
            builder.ret(builder.function.return_value.type(-1))


CPU = NumbaTarget(True, intrinsic, ir, analysis, errors, rewrites)


def compiled_for(dispatcher: Any, kinds: Sequence[Any]) -> Any:
    """Compiles as a call with these types would, defaults and *args included. It has a `signature`."""
    return dispatcher.overloads[tuple(dispatcher.get_call_template(tuple(kinds), {})[2])]


def may_raise(dispatcher: Any) -> bool:
    """Numba keeps a pickle of each exception that the optimised code can still raise."""
    return any("picklebuf" in code for code in dispatcher.inspect_llvm().values())


def may_allocate(dispatcher: Any) -> bool:
    return any("NRT_MemInfo_alloc" in code for code in dispatcher.inspect_llvm().values())


def settings() -> tuple:
    """The kind of CPU, and those of Numba's options that shape its code."""
    names = "OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML", "NRT_STATS"
    options = [repr(getattr(config, name, None)) for name in names]
    return cpu_target.target_context.codegen().magic_tuple(), options


def is_extended(concerns: Callable[[Any], bool]) -> bool:
    """Whether code outside Numba and gpulab has given a meaning to an attribute, or to a function
    that `concerns` the caller, as `numba.extending.overload` does.
    """
    typed, lowered = templates.builtin_registry, imputils.builtin_registry
    counts = len(typed.attributes), len(typed.functions), len(lowered.functions)
    has_attribute, functions = _extensions(counts)
    return has_attribute or any(map(concerns, functions))


@lru_cache(maxsize=1)
def _extensions(_counts: tuple[int, ...]) -> tuple[bool, list[Any]]:
    """Whether foreign code has added an attribute, and the functions that it has extended.

    `_counts` is only the cache's key: the registries have thousands of entries and only grow, so
    their lengths show a change.
    """

    def foreign(maker: Any) -> bool:
        if overload := getattr(maker, "_overload_func", None):  # some of Numba's have no module
            code = getattr(overload, "__code__", None)
            return not (code and code.co_filename.startswith(_NUMBAS_FOLDER))
        return (maker.__module__ or "").partition(".")[0] not in ("numba", "gpulab")

    typed, lowered = templates.builtin_registry, imputils.builtin_registry
    functions = [getattr(each, "key", None) for each in typed.functions if foreign(each)]
    functions += [target for each, target, _ in lowered.functions if foreign(each)]
    return any(map(foreign, typed.attributes)), functions


def has_symbols(names: Sequence[str]) -> bool:
    """Whether machine code can call these. Numba adds some only when it first compiles."""
    context = cpu_target.target_context
    if not all(map(binding.address_of_symbol, names)):
        with compiler_lock.global_compiler_lock:
            context.refresh()
    return all(map(binding.address_of_symbol, names))


class CompiledCallee:
    """A function that `compiled_for` gave, for code in `module` to call.

    It is copied into that code, unless it needs objects that only Numba's own engine can reach.
    `portable` says whether the result holds no address in this process.
    """

    def __init__(self, compiled: Any) -> None:
        self._compiled, self.context, library = compiled, compiled.target_context, compiled.library
        self.module, name = self.context.create_module("caller"), compiled.fndesc.llvm_func_name
        form = self.context.call_conv.get_function_type(
            compiled.signature.return_type, compiled.signature.args
        )
        self._function = llvm.Function(self.module, form, name)
        with compiler_lock.global_compiler_lock:
            code = library.get_llvm_str()
            self._copy = binding.parse_assembly(code)
            if re.search(r"\n  [^\n]*NumbaEnv", code) or not has_symbols(_undefined(self._copy)):
                self._copy = None
                binding.add_symbol(name, library.get_pointer_to_function(name))
        self.portable = self._copy is not None and not library.has_dynamic_globals

    def call(self, builder: Any, values: Sequence[Any]) -> tuple[Any, list[tuple[Any, Any]]]:
        """Whether it raised, and the kind and the value of each number that it returned."""
        signature = self._compiled.signature
        status, returned = self.context.call_conv.call_function(
            builder, self._function, signature.return_type, signature.args, values
        )
        return status.is_error, numbers_of(builder, signature.return_type, returned)

    def object_code(self, name: str) -> tuple[bytes, list[str]]:
        """The object code of `module`, which exports only `name`, and the symbols it needs."""
        with compiler_lock.global_compiler_lock:
            module, codegen = binding.parse_assembly(str(self.module)), self.context.codegen()
            if self._copy is not None:
                module.link_in(self._copy)
            for value in (*module.functions, *module.global_variables):
                if not (value.is_declaration or value.name == name or value.name[:5] == "llvm."):
                    value.linkage = "internal"
            module.verify()
            passes, builder = codegen._module_pass_manager()
            passes.run(module, builder)
            return codegen._tm.emit_object(module), _undefined(module)


def _undefined(module: Any) -> list[str]:
    values = (*module.functions, *module.global_variables)
    return [each.name for each in values if each.is_declaration and each.name[:5] != "llvm."]


def is_being_compiled(value: Any) -> bool:
    return bool(getattr(value, "is_compiling", False))


def declared_signature(dispatcher: Any) -> Any:
    """The signature that `njit` was given, if that was exactly one."""
    signatures = dispatcher.nopython_signatures
    return signatures[0] if len(signatures) == 1 and not dispatcher._can_compile else None


def compiled_apart(value: Any) -> tuple[str, str] | None:
    """A function's name and that of its decorator, if no `NumbaTarget.rewrite` of a caller reaches it."""
    for kind, decorator in _COMPILED_APART.items():
        if isinstance(value, kind):
            function = value.kernel_ir.func_id.func if kind is StencilFunc else value
            return function.__name__, decorator
    return None


def cache_with(
    dispatcher: Any, load: Callable[[tuple], bytes | None], store: Callable[[tuple, bytes], None]
) -> None:
    """Has the dispatcher cache its code through `load` and `store`.

    Their key holds the signature and the kind of CPU.
    """

    def key(signature: Any, context: Any) -> tuple:
        return context.codegen().magic_tuple(), str(signature)

    class CodeCache(caching.NullCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            # A refresh takes most of a second, and code that needs no runtime loads without one.
            if dispatcher.targetoptions.get("_nrt", True):
                context.refresh()
            stored = load(key(signature, context))
            return stored and compiler.CompileResult._rebuild(context, *pickle.loads(stored))

        def save_overload(self, signature: Any, result: Any) -> None:
            if not result.library.has_dynamic_globals:  # those are addresses in this process
                store(key(signature, result.target_context), serialize.dumps(result._reduce()))

    dispatcher._cache = CodeCache()


class TypedCall(NamedTuple):
    """`callee` is a function, or the name of an array's method. That array is the last of `kinds`."""

    callee: Any
    kinds: tuple
    keywords: tuple[str, ...]  # of the last arguments
    file: str
    line: int


def typed_calls(dispatcher: Any, seen: set[Any]) -> Iterator[TypedCall]:
    """The calls in code that has been compiled for the CPU, and in its helpers.

    The calls of the helpers themselves are left out.
    """
    seen.add(dispatcher)
    for compiled in dispatcher.overloads.values():
        if not hasattr(typed := compiled.type_annotation, "blocks"):  # it came from a cache
            continue
        blocks = typed.blocks.values()
        values = {s.target.name: s.value for b in blocks for s in b.find_insts(ir.Assign)}
        for call in (call for block in blocks for call in block.find_exprs("call")):
            kind, origin = typed.typemap[call.func.name], values.get(call.func.name)
            if isinstance(kind, types.Dispatcher):
                if kind.dispatcher not in seen:
                    yield from typed_calls(kind.dispatcher, seen)
                continue
            callee, given = function_of(kind), [*call.args, *(value for _, value in call.kws)]
            if isinstance(getattr(kind, "this", None), types.Array) and hasattr(origin, "attr"):
                callee, given = origin.attr, [*given, origin.value]  # type: ignore[union-attr]
            kinds = tuple(types.unliteral(typed.typemap[each.name]) for each in given)
            keywords = tuple(name for name, _ in call.kws)
            yield TypedCall(callee, kinds, keywords, call.loc.filename, call.loc.line)


def typed_operators(dispatcher: Any, seen: set[Any]) -> Iterator[TypedCall]:
    """As `typed_calls`, for operators. The callee is None where Numba has merged several."""
    seen.add(dispatcher)
    for compiled in dispatcher.overloads.values():
        if not hasattr(typed := compiled.type_annotation, "blocks"):
            continue
        for kind in typed.typemap.values():
            if isinstance(kind, types.Dispatcher) and kind.dispatcher not in seen:
                yield from typed_operators(kind.dispatcher, seen)
        for found in (each for block in typed.blocks.values() for each in block.find_exprs()):
            if found.op in ("binop", "inplace_binop", "unary", "arrayexpr"):
                kinds = tuple(typed.typemap[each.name] for each in found.list_vars())
                yield TypedCall(
                    None if found.op == "arrayexpr" else found.fn,
                    kinds,
                    (),
                    found.loc.filename,
                    found.loc.line,
                )


def function_of(kind: Any) -> Any:
    """The function that a type stands for, as np.add, or None."""
    key = getattr(kind, "typing_key", None)
    return key if callable(key) else None


def items_of(builder: Any, value: Any) -> list[Any]:
    """The items of an LLVM value that holds a tuple."""
    return [builder.extract_value(value, n) for n in range(len(value.type.elements))]


def numbers_of(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """The kind and the value of a number, or of each one in nested tuples."""
    if not isinstance(kind, types.BaseTuple):
        return [(types.unliteral(kind), value)]
    items = ((each, builder.extract_value(value, n)) for n, each in enumerate(kind))
    return [number for item in items for number in numbers_of(builder, *item)]


def shape_of(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    return items_of(builder, context.make_array(kind)(context, builder, value).shape)


def size_of_flat(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """`value` is an array's `.flat`."""
    array = context.make_helper(builder, kind, value).array
    return context.make_array(kind.array_type)(context, builder, array).nitems


def overlap(context: Any, builder: Any, *pair: tuple[Any, Any]) -> Any:
    """Whether two arrays may share memory. Two views of the same elements in the same order don't."""
    extents, layouts = [], []
    for kind, value in pair:
        array = context.make_array(kind)(context, builder, value)
        shape, strides = items_of(builder, array.shape), items_of(builder, array.strides)
        found = get_array_memory_extents(context, builder, kind, array, shape, strides, array.data)
        extents += found
        layouts.append([*found, *shape, *strides])
    shared = extents_may_overlap(context, builder, *extents)
    if len(layouts[0]) != len(layouts[1]):
        return shared
    differences = [builder.icmp_signed("!=", a, b) for a, b in zip(*layouts, strict=True)]
    return builder.and_(shared, reduce(builder.or_, differences))


def returned(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An intrinsic's argument as its result, which needs a reference of its own."""
    if context.enable_nrt:
        context.nrt.incref(builder, kind, value)
    return value


class ListedArray(types.Array):
    """A read-only array that stands for a list, as its slices and rows do."""

    def __init__(self, dtype: Any, ndim: int, layout: str = "C") -> None:
        name = f"list of {dtype} ({ndim}d, {layout})"
        super().__init__(dtype, ndim, layout, readonly=True, name=name)

    def copy(self, *args: Any, **changes: Any) -> Any:
        plain = super().copy(*args, **changes)
        return plain if plain.mutable else ListedArray(plain.dtype, plain.ndim, plain.layout)


register_model(ListedArray)(models.ArrayModel)


@cache
def array_at(kind: Any) -> Any:
    """For either target, an intrinsic that makes a contiguous array from an address and a shape."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, shape = context.make_array(kind)(context, builder), items_of(builder, values[1])
        strides = [context.get_constant(types.intp, np.dtype(str(kind.dtype)).itemsize)]
        for length in shape[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()

    def view(_: Any, address: Any, shape: Any) -> Any:
        return kind(types.int64, types.UniTuple(types.int64, kind.ndim)), lower

    return intrinsic(view)


def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.get_value_as_data(builder, signature.args[1], values[1])
    builder.store(data, builder.inttoptr(values[0], data.type.as_pointer()))
    return context.get_dummy_value()


@intrinsic
def store_at(_: Any, address: Any, number: Any) -> Any:
    """Stores a number at an address, which is an int. It serves both targets."""
    # Numba remembers only the last lowering for these types, so both targets must get the same one.
    return types.none(types.int64, number), _store


@intrinsic
def borrowed(_: Any, array: Any, shape: Any) -> Any:
    """The array, given its own shape with constants in it, and with no count of references.

    The checks of constant indices then fold away, and the others' exits have nothing to release.
    """

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        view.shape = context.cast(builder, values[1], shape, types.UniTuple(types.intp, array.ndim))
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array, shape), lower
