"""`gl.CudaModule`: CUDA C++ with Python functions inlined in it."""

import hashlib
import json
import pickle
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from gpulab import cpython
from gpulab.backends.cuda import images, linking
from gpulab.backends.cuda.native_call import MachineCode
from gpulab.callbacks import declarations, ptx, reach
from gpulab.callbacks.cuda_call import CudaKernel
from gpulab.callbacks.functions import CFunction, default_arch
from gpulab.callbacks.parameters import Parameter
from gpulab.callbacks.python_code import c_type
from gpulab.errors import CompileError, LaunchError, Location
from gpulab.frontend import pickling

_TWICE = "is both linked and defined in the source. Drop one."
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_KERNEL_NAME = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>(), *-]*>)?", re.ASCII)


class CudaModule:
    """CUDA C++ with Python functions inlined in it. It is compiled now, which needs no GPU.

    `module[name]` gives a kernel, and `module[name][grid, block](...)` launches it.

    Args:
        source: The CUDA C++.
        link: For each name that the source calls, a `gl.cfunc` function. It is declared for you.
        options: A list of flags for NVRTC.
        file: A name under which `linecache` already holds the source.

    Attributes:
        names: The kernels that were compiled, and the templates.
        warnings: What the compiler said, as text.
        arch: The architecture that it was compiled for: the GPU's, or else sm_90.
        fingerprint: A digest of the compiled code.

    Example:
        >>> square = gl.cfunc("float64(float64)")(lambda x: x * x)
        >>> source = "__global__ void apply(double* x) { x[threadIdx.x] = f(x[threadIdx.x]); }"
        >>> module = gl.CudaModule(source, link={"f": square})
        >>> module.names
        ['apply']
        >>> module["apply"][1, 32](gl.xp.ones(32))  # doctest: +SKIP
    """

    def __init__(
        self,
        source: str,
        *,
        link: Mapping[str, CFunction] | None = None,
        options: Sequence[str] = (),
        file: str | None = None,
    ) -> None:
        if not isinstance(source, str) or "\0" in source:
            raise CompileError("gl.CudaModule takes CUDA C++ as a string, with no NUL in it.")
        if not isinstance(options, list | tuple) or not all(isinstance(o, str) for o in options):
            raise CompileError('`options` is a list of NVRTC\'s flags, as ["--use_fast_math"].')
        self.source, self.options = source, tuple(options)
        self.file = file or f"cuda-{hashlib.sha256(source.encode()).hexdigest()[:6]}.cu"
        if file is None:
            cpython.remember_source(self.file, source.splitlines(True))
        self._link: dict[str, CFunction] | bytes = _checked({} if link is None else link)
        self._images: dict[tuple, images.Image] = {}
        self._kernels: dict[str, CudaKernel] = {}
        self._reaches: dict[str, tuple[ptx.PtxReach, set[ptx.Root]]] = {}
        self.arch = default_arch()
        self._compile()
        # The text alone would miss a change to a header, or to a linked function's globals.
        self.fingerprint = hashlib.sha256(self._image(self.arch).cubin).hexdigest()

    @property
    def link(self) -> dict[str, CFunction]:
        if isinstance(self._link, bytes):
            self._link = pickle.loads(self._link)
        return dict(self._link)

    @property
    def names(self) -> list[str]:
        """The kernels that were compiled, as "space::name", and templates, which need arguments."""
        templates = [each.name for each in self._declared if each.template]
        found = {*templates, *map(self._name_of, self._symbols)}
        order = {each.name: i for i, each in reversed(list(enumerate(self._declared)))}
        return sorted(found, key=lambda name: (order.get(name.partition("<")[0], len(order)), name))

    @property
    def warnings(self) -> str:
        return self._image(self.arch).log.strip()

    def __getitem__(self, name: str) -> CudaKernel:
        """The kernel called `name`, which may have a namespace and arguments: "space::kernel<float>".

        `kernel[grid, block](...)` launches it, and `kernel[grid, block].bind(...)` gives a Call. A
        third entry gives dynamic shared bytes.

        Example:
            >>> module = gl.CudaModule("__global__ void clear(double* x) { x[threadIdx.x] = 0; }")
            >>> call = module["clear"][1, 32].bind(gl.xp.ones(32))
            >>> call()  # doctest: +SKIP
        """
        if not isinstance(name, str) or not _KERNEL_NAME.fullmatch(name):
            raise LaunchError(
                f'{name!r} is not a kernel\'s name. Write module["name"][grid, block].'
            )
        if name not in self._kernels:
            self._kernels[name] = self._find(name)
        return self._kernels[name]

    def image_of(self, kernel: CudaKernel, arch: str) -> images.Image:
        """The code that holds the kernel.

        An instance of a template is built apart from the module, and so is a kernel that takes a
        function pointer.
        """
        relocatable = any(parameter.kind == "function" for parameter in kernel.declared)
        own = kernel.instantiated or relocatable
        return self._image(arch, kernel.__name__ if own else "", relocatable)

    def machine_code(self, kernel: CudaKernel, arch: str) -> MachineCode:
        lines = enumerate(self.source.splitlines(), 1)
        source = {Location(self.file, number): text for number, text in lines}
        return MachineCode(self.image_of(kernel, arch).cubin, kernel.symbol, source)

    def effects_of(
        self, kernel: CudaKernel, args: Mapping[str, Any], arrays: Sequence[str]
    ) -> reach.Reached:
        """What the kernel's PTX does with these arguments, of which `arrays` names the arrays."""
        if (name := kernel.__name__) not in self._reaches:
            text, flags = f"{self._head}{self.source}\n", self.options
            unit = linking.translate(text, self.arch, self.file, [name], flags, ptx=True)
            code = ptx.Module(unit.code.rstrip(b"\0").decode(errors="replace"))
            pointers = [i for i, parameter in enumerate(kernel.declared) if parameter.pointer]
            self._reaches[name] = (
                code.reach(unit.symbols[name], pointers),
                code.changing_variables(),
            )
        return reach.effects(*self._reaches[name], self.link, args, arrays)

    def __getstate__(self) -> dict[str, Any]:
        # The functions are compiled again only if another architecture is asked for.
        link = self._link if isinstance(self._link, bytes) else pickling.dumps(self._link)
        return vars(self) | {"_link": link}

    def __repr__(self) -> str:
        return f"<CudaModule of {', '.join(self.names) or 'no kernels'}>"

    def _compile(self) -> None:
        """Compiles with the linked functions declared before the source.

        The source may take a pointer that a function only reads as `const` or not, so both
        declarations are tried. If both fail, the error of the one that got further is raised.
        """
        errors = []
        for prelude in dict.fromkeys(map(self._prelude, (False, True))):
            self._head = f"{prelude}#line 1 {json.dumps(self.file)}\n"
            try:
                self._image(self.arch)
            except CompileError as error:
                if _TWICE in error.message:  # with `const` it would pass, as an overload
                    raise
                errors.append(error)
            else:
                return
        raise max(errors, key=lambda error: error.line or 0) from None

    def _prelude(self, const: bool) -> str:
        lines = (
            f'extern "C" __device__ {_declaration(name, function, const)};\n'
            for name, function in self.link.items()
        )
        return '#line 1 "link"\n' + "".join(lines)

    def _image(self, arch: str, instance: str = "", relocatable: bool = False) -> images.Image:
        """Builds the source with its linked functions, and with the kernel `instance` if given.

        Only relocatable code can call a function of another module. LTO doesn't give such code, so
        the functions are then linked as PTX.
        """
        relocatable |= "-rdc=true" in self.options
        if (key := (arch, instance, relocatable)) not in self._images:
            ltoir, texts = [], []
            for name, f in self.link.items():
                if relocatable:
                    texts.append(f.python_code.ptx(f.signature, name, arch))
                else:
                    ltoir.append(f.python_code.ltoir(f.signature, name, arch))
            try:
                self._images[key] = linking.build(
                    f"{self._head}{self.source}\n",
                    arch=arch,
                    ltoir=ltoir,
                    ptx=texts,
                    file=self.file,
                    names=[instance] if instance else [],
                    options=[*dict.fromkeys([*self.options, *["-rdc=true"] * relocatable])],
                )
            except CompileError as error:
                raise self._explained(error) from None
        return self._images[key]

    def _front_end(self, text: str, names: Sequence[str] = ()) -> linking.Unit:
        flags = dict.fromkeys([*self.options, "-dlto", "-rdc=true"])  # these leave out the back end
        return linking.translate(text, self.arch, self.file, names, [*flags])

    @cached_property
    def _live(self) -> str:
        log_of = lambda text: self._front_end(f"{self._head}{text}\n").log
        return declarations.live_text(self.source, log_of)

    @cached_property
    def _declared(self) -> list[declarations.Declaration]:
        return declarations.declared_kernels(self._live)

    @cached_property
    def _symbols(self) -> list[str]:
        return declarations.compiled_kernels(self._image(self.arch).cubin)

    def _name_of(self, symbol: str) -> str:
        """A kernel's name in the source. The symbol of an `extern "C"` one lacks its namespaces."""
        name = declarations.demangled(symbol)
        spelled = [each.name for each in self._declared]
        if name != symbol or name in spelled:
            return name
        taken = set(map(declarations.demangled, self._symbols))
        return next((s for s in spelled if s.endswith(f"::{name}") and s not in taken), name)

    def _find(self, name: str) -> CudaKernel:
        """Has the compiler look up the kernel, and spell its parameters' types through probe.cu."""
        probe = f"gpulab_probe::found<decltype(gpulab_probe::codes(&{name}))>"
        text = f'#line 1 "probe"\n{linking.packaged(__package__, "probe.cu")}'
        text += f'{self._head}{self.source}\n#line 1 "probe"\n'
        try:
            symbols = self._front_end(text, [name, probe]).symbols
        except CompileError as error:
            if error.location and error.location.file == self.file:
                raise
            raise LaunchError(
                f"The module has no single kernel `{name}`. {self._advice(name)}"
            ) from None
        codes = [int(code) for code in re.findall(r"Lx(\d+)E", symbols[probe])]
        names = self._parameter_names(symbols[name], len(codes))
        parameters = [Parameter.decoded(n or f"arg{i}", codes[i]) for i, n in enumerate(names)]
        instantiated = symbols[name] not in self._symbols
        kernel = CudaKernel(self, name, symbols[name], parameters, instantiated)
        kernel.symbol = self.image_of(kernel, self.arch).symbols.get(name, kernel.symbol)
        return kernel

    def _parameter_names(self, symbol: str, count: int) -> list[str]:
        """The names in the kernel's last declaration, since a definition follows any prototype.

        A macro may hide a namespace from the text, so a single match of the bare name also serves.
        """
        name = self._name_of(symbol).partition("<")[0]
        fitting = [each for each in self._declared if len(each.parameters) == count]
        exact = [each for each in fitting if each.name == name]
        like = [e for e in fitting if e.name.rpartition(":")[2] == name.rpartition(":")[2]]
        found = exact or like * (len(like) == 1)
        return found[-1].parameters if found else [""] * count

    def _advice(self, name: str) -> str:
        if any(each.template and each.name == name for each in self._declared):
            return f'Give its template arguments, as "{name}<float>".'
        if [*map(self._name_of, self._symbols)].count(name) > 1:
            return "Several have that name. Give each its own."
        if not (names := self.names):
            return "It has none."
        plain = name.partition("<")[0].rpartition(":")[2]
        inside = any(each.partition("<")[0].endswith(f"::{plain}") for each in names)
        hint = " Give its namespace, and any template arguments." * inside
        return f"Its kernels are {', '.join(names)}.{hint}"

    def _first_use(self, name: str) -> Location | None:
        lines = enumerate(self._live.split("\n"), 1)
        used = (number for number, text in lines if re.search(rf"\b{re.escape(name)}\b", text))
        return next((Location(self.file, number) for number in used), None)

    def _explained(self, error: CompileError) -> CompileError:
        link = self.link
        if isinstance(error, linking.Unresolved):
            name = declarations.demangled(error.message).partition("<")[0].rpartition(":")[2]
            place = self._first_use(name)
            if name in link:
                return CompileError(_mismatch(name, link[name]), place)
            return CompileError(
                f'Nothing defines `{name}`. Define it, or link a gl.cfunc: link={{"{name}": f}}.',
                place,
            )
        if twice := re.search(
            r"'(\w+)'(: symbol multiply defined| in .*first defined)", error.message
        ):
            return CompileError(f"`{twice[1]}` {_TWICE}", self._first_use(twice[1]))
        if error.location and error.location.file == "link":
            name = list(link)[min(error.location.line, len(link)) - 1]
            return CompileError(f"`{name}` can't name a function in CUDA C++. Link it as another.")
        line = error.location.text if error.location else ""
        for name, function in link.items():
            about_types = re.search(r"overload|linkage|incompatible|arguments? in", error.message)
            if about_types and re.search(rf"\b{name}\s*\(", line):
                return CompileError(f"{error.message}. {_mismatch(name, function)}", error.location)
        return error


def _checked(link: Any) -> dict[str, CFunction]:
    if not isinstance(link, Mapping):
        raise CompileError('`link` maps names to functions, as link={"objective": f}.')
    for name, function in link.items():
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
            raise CompileError(f"{name!r} can't name a function in CUDA C++.")
        if not isinstance(function, CFunction):
            raise CompileError(
                f"`{name}` is a {type(function).__name__}, which can't be linked. "
                'Give it C types with @gl.cfunc("float64(float64)").'
            )
        try:
            linking.translate(f"namespace p {{ using ::{name}; }}", "sm_90", "link", (), ["-dlto"])
        except CompileError:
            continue
        # The compiler would go on calling its own function of that name.
        raise CompileError(f"CUDA C++ already has `{name}`. Link the function under another name.")
    return dict(link)


def _declaration(name: str, function: CFunction, const: bool) -> str:
    listed = (
        "const " * (const and parameter.const and c_type(each).count("*") == 1) + c_type(each)
        for parameter, each in zip(function.parameters, function.signature.args, strict=True)
    )
    return f"{c_type(function.signature.return_type)} {name}({', '.join(listed)})"


def _mismatch(name: str, function: CFunction) -> str:
    return (
        f"This doesn't match the linked function, which is `{_declaration(name, function, True)}`. "
        "It is declared for you."
    )
