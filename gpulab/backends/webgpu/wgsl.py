"""Spells a workgroup's code in WGSL."""

import math
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from functools import singledispatchmethod

import numpy as np

from gpulab.backends.webgpu.threads.code import (
    Assign,
    Barrier,
    Body,
    Command,
    Jump,
    Let,
    Local,
    Memory,
    Repeat,
    Section,
    Subroutine,
    ThreadCode,
    When,
    Write,
)
from gpulab.backends.webgpu.threads.nodes import INTEGER_OF, Expr
from gpulab.backends.webgpu.threads.pruning import uses_in
from gpulab.errors import Location

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "lt": "<", "le": "<=",
}  # fmt: skip
# T is the result's type, and U the unsigned type of the integer operand or result.
_SPELLINGS = {
    "neg": "-{0}", "shl": "({0} << {1})", "shr": "({0} >> {1})", "ushr": "{T}({U}({0}) >> {1})",
    "ult": "({U}({0}) < {U}({1}))", "ule": "({U}({0}) <= {U}({1}))",
    "udiv": "{T}({U}({0}) / {U}({1}))",
    "umin": "{T}(min({U}({0}), {U}({1})))", "umax": "{T}(max({U}({0}), {U}({1})))",
    "choose": "select({2}, {1}, {0})", "convert": "{T}({0})", "uconvert": "{T}({U}({0}))",
    "bitcast": "bitcast<{T}>({0})", "high": "i32({0} >> 32u)",
    "join": "(i64(u64(u32({0}))) | (i64({1}) << 32u))",  # wgpu's i64 of a u32 would extend its sign
    "opaque": "({0} ^ launch.zero_)", "from_half": "unpack2x16float(u32({0})).x",
    "found": "{0}.old_value", "swapped": "{0}.exchanged", "thread": "thread",
}  # fmt: skip
_ATOMICS = {
    "atomic_add": "atomicAdd", "atomic_and": "atomicAnd", "atomic_or": "atomicOr",
    "atomic_xor": "atomicXor", "atomic_max": "atomicMax", "atomic_min": "atomicMin",
    "atomic_xchg": "atomicExchange", "try_swap": "atomicCompareExchangeWeak",
    "uniform_load": "workgroupUniformLoad", "load": "atomicLoad",
}  # fmt: skip
_NEEDS_BRACKETS = {"neg", "not", "shl", "shr", "ushr", "high"}  # around an infix operand
_SUFFIXES = {"i64": "li", "f64": "lf"}
_LONGEST = 100  # a longer expression gets a name
_LEAVES = ("constant", "uniform", "workgroup", "thread", "parameter", "part")


def render(code: ThreadCode) -> str:
    return _ShaderText(code).text()


def _comment(text: str) -> str:
    """WGSL has more kinds of line break than Python's source."""
    return "// " + "".join(each if each.isprintable() else " " for each in text)


def _stem(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name, flags=re.ASCII).lstrip("_0123456789").rstrip("_") or "v"


def _item(memory: Memory) -> str:
    if memory.atomic:
        return f"atomic<{memory.type}>"
    return memory.type if memory.width == 1 else f"vec{memory.width}<{memory.type}>"


class _ShaderText:
    """Writes a whole shader, and names its globals.

    Endings keep names apart. A global has one that no keyword or built-in has, such as `_data`, and
    only a local ends in _ and a number.
    """

    def __init__(self, code: ThreadCode) -> None:
        self.code = code
        self.names: dict[Expr | Memory | Subroutine, str] = {}
        self.taken: set[str] = set()
        self.functions: dict[str, str] = {}
        for node in code.uniforms:
            self.declare(node, node.value, "_")
        for memory in code.storage:
            self.declare(memory, memory.name, "_data")
        for memory in code.shared:
            self.declare(memory, memory.name, "_shared")

    def declare(self, thing: Expr | Memory | Subroutine, name: str, ending: str) -> str:
        name = _stem(name) + ending
        while name in self.taken:
            name += "x"
        self.taken.add(name)
        self.names[thing] = name
        return name

    def function(self, made: Subroutine) -> str:
        if made not in self.names:
            name = self.declare(
                made, made.name, "_fn" * (made.name[-3:] not in (*INTEGER_OF, "i32"))
            )
            writer = _BodyWriter(self, made.body, [made.result])
            writer.body(made.body)
            writer.line(f"return {writer.text(made.result)};")
            parameters = ", ".join(f"{each.value}: {each.type}" for each in made.parameters)
            head = f"fn {name}({parameters}) -> {made.result.type} {{"
            self.functions[name] = "\n".join([head, *writer.lines, "}"])
        return self.names[made]

    def from_bits(self, type: str) -> str:
        """An infinity or a NaN is an error in a constant expression, and a call isn't one."""
        name = f"{type}_from_bits"
        self.functions[name] = (
            f"fn {name}(bits: {INTEGER_OF[type]}) -> {type} {{\n    return bitcast<{type}>(bits);\n}}"
        )
        return name

    def text(self) -> str:
        code, writer = self.code, _BodyWriter(self, self.code.body)
        writer.body(code.body)
        if writer.lines[-1].strip() == "return;":
            del writer.lines[-1]
        fields = (f"    {self.names[node]}: {node.type}," for node in code.uniforms)
        bindings = (
            f"@group(0) @binding({number}) var<storage, {'read_write' if memory.writable else 'read'}> "
            f"{self.names[memory]}: array<{_item(memory)}>;"
            for number, memory in enumerate(code.storage, 1)
        )
        shared = (
            f"var<workgroup> {self.names[memory]}: array<{_item(memory)}, {memory.length}>;"
            for memory in code.shared
        )
        lines = [
            _comment(f"{code.name}: each block is a workgroup of {code.threads} threads."),
            "",
            f"@compute @workgroup_size({code.threads})",
            "fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {",
            "    let thread = i32(local);",
            *writer.lines,
            "}",
        ]
        declarations = [
            "struct Launch {",
            *fields,
            "}",
            "",
            "@group(0) @binding(0) var<uniform> launch: Launch;",
            *bindings,
            *shared,
        ]
        return (
            "\n\n".join(["\n".join(lines), "\n".join(declarations), *self.functions.values()])
            + "\n"
        )


class _BodyWriter:
    """A node that is used once is written where it is used. Any other gets a name."""

    def __init__(self, module: _ShaderText, body: Body, results: Sequence[Expr] = ()) -> None:
        self.module, self.uses = module, uses_in(body, results)
        self.lines: list[str] = []
        self.scope: ChainMap[Expr | Local, str] = ChainMap()
        # Reads that may yet be written where they are used, each with the name that it wants.
        self.waiting: dict[Expr, str | None] = {}
        self.counts: Counter[str] = Counter()
        self.shown: Location | None = None
        self.place: Location | None = None

    def line(self, text: str) -> None:
        indent = "    " * len(self.scope.maps)
        if self.place and self.place != self.shown and text[0] != "}":
            self.lines.append(indent + _comment(f"line {self.place.line}: {self.place.text}"))
            self.shown = self.place
        self.lines.append(indent + text)

    def name(self, thing: Expr | Local, wanted: str | None) -> str:
        stem = _stem(wanted or "t")
        self.scope[thing] = name = f"{stem}_{self.counts[stem]}"
        self.counts[stem] += 1
        return name

    def let(self, node: Expr, text: str, wanted: str | None = None) -> str:
        self.line(f"let {self.name(node, wanted)} = {text};")
        return self.scope[node]

    def text(self, node: Expr) -> str:
        if node in self.scope:
            return self.scope[node]
        if node.op in ("load", "read"):
            # A read that isn't waiting raises here: spelled again, it could give another value.
            del self.waiting[node]
        text = self.spell(node)
        shared = self.uses[node] > 1 and node.op not in _LEAVES
        return self.let(node, text) if shared or len(text) > _LONGEST else text

    def operand(self, node: Expr, of: Expr, place: int) -> str:
        text = self.text(node)
        if of.op in ("shl", "shr", "ushr") and place == 1:
            return f"u32({text})" if node.known is None else f"{text}u"
        if node.known is not None:
            # A literal has no type of its own: `u32(-1)` is an error, and `-1 >> n` has 64 bits.
            typed = of.op in _SPELLINGS and of.op != "choose" and node.type == "i32"
            return f"i32({text})" if typed and node.known < 0 else text
        tight = of.op in _INFIX or of.op in _NEEDS_BRACKETS
        loose = node.op in _INFIX or node.op in ("neg", "not")
        sums = of.op in ("add", "sub") and (node.op == "mul" or (node.op == "add" and not place))
        return f"({text})" if tight and loose and not sums and node not in self.scope else text

    def spell(self, node: Expr) -> str:
        op, names = node.op, self.module.names
        if op == "constant":
            return self.literal(node)
        args = [self.operand(arg, node, place) for place, arg in enumerate(node.args)]
        if args and node.value is None and all(arg.known is not None for arg in node.args):
            # The compiler would fold it, and refuse a result that overflows.
            self.line(f"var {self.name(variable := Local('', ''), None)} = {args[0]};")
            args[0] = self.scope[variable]
        if op in _INFIX:
            return f"{args[0]} {_INFIX[op]} {args[1]}"
        if op in _SPELLINGS:
            integer = next((x.type for x in (*node.args, node) if x.type[0] == "i"), "")
            return _SPELLINGS[op].format(*args, T=node.type, U="u" + integer[1:])
        if op in _ATOMICS:
            place = f"{names[node.value]}[{args[0]}]"
            plain = op == "load" and not node.value.atomic
            return place if plain else f"{_ATOMICS[op]}({', '.join(['&' + place, *args[1:]])})"
        match op:
            case "not":
                return ("!" if node.type == "bool" else "~") + args[0]
            case "part":
                return f"{args[0]}.{'xyzw'[node.value]}"
            case "workgroup":
                return f"i32(group.{'xyz'[node.value]})"
            case "uniform":
                return f"launch.{names[node]}"
            case "parameter":
                return node.value
            case "read":
                return self.scope[node.value]
            case "vector":
                op = f"vec{node.width}<{node.type}>"
            case "call":
                op = self.module.function(node.value)
        return f"{op}({', '.join(args)})"

    def literal(self, node: Expr) -> str:
        number, suffix = node.value, _SUFFIXES.get(node.type, "")
        if node.type == "bool":
            return str(number).lower()
        if node.type not in INTEGER_OF:
            if number == -(2**63):
                return "(-9223372036854775807li - 1li)"
            return f"{number:#x}{suffix}" if number >= 2**24 else f"{number}{suffix}"
        ordinary = 1e-37 < abs(number) < 1e38 or (number == 0 and math.copysign(1, number) > 0)
        if not ordinary:
            bits = self.literal(node.bitcast(INTEGER_OF[node.type]))
            return f"{self.module.from_bits(node.type)}({bits})"
        return f"{number!r}{suffix}" if suffix else str(np.float32(number))

    def body(self, body: Body) -> None:
        for statement in body:
            self.statement(statement)

    def block(self, head: str, body: Body) -> None:
        self.settle()
        self.line(head)
        self.scope, place = self.scope.new_child(), self.place
        self.body(body)
        self.scope, self.place = self.scope.parents, place

    @singledispatchmethod
    def statement(self, statement: Command) -> None:
        raise NotImplementedError(statement)

    @statement.register
    def _section(self, section: Section) -> None:
        self.place = section.location or self.place
        self.body(section.body)

    @statement.register
    def _let(self, let: Let) -> None:
        if (node := let.node) in self.scope or node.op in _LEAVES:
            return
        quick = node.op == "read" or (node.op == "load" and node.value.length and node.width == 1)
        if let.acts and self.uses[node] == 1:
            text = self.spell(node)
            self.settle()
            self.line(f"_ = {text};")
        elif quick and self.uses[node] == 1:
            self.waiting[node] = let.name
        else:
            self.let(node, self.spell(node), let.name)

    def settle(self, changing: Callable[[Local | Memory], bool] = lambda source: True) -> None:
        """Gives a `let` to each waiting read whose variable or memory is about to change."""
        for node in [node for node in self.waiting if changing(node.value)]:
            if node in self.waiting:  # and not in another's index
                name = self.waiting.pop(node)
                self.let(node, self.spell(node), name)

    @statement.register
    def _assign(self, assign: Assign) -> None:
        text, variable = self.text(assign.node), assign.variable
        if assign.declares:
            self.line(f"var {self.name(variable, variable.name)}: {variable.type} = {text};")
        else:
            self.settle(lambda source: source is variable)
            self.line(f"{self.scope[variable]} = {text};")

    @statement.register
    def _write(self, write: Write) -> None:
        place = f"{self.module.names[write.memory]}[{self.text(write.index)}]"
        text = self.text(write.node)
        self.line(
            f"atomicStore(&{place}, {text});" if write.memory.atomic else f"{place} = {text};"
        )

    @statement.register
    def _when(self, when: When) -> None:
        condition = self.text(when.condition)
        if all(
            isinstance(each, Write) or (isinstance(each, Let) and each.acts) for each in when.then
        ):
            for each in when.then:  # what several guards share is named before the first
                self.name_shared(each.node.args if isinstance(each, Let) else each.nodes)
        self.block(f"if {condition} {{", when.then)
        if when.otherwise:
            self.block("} else {", when.otherwise)
        self.line("}")

    def name_shared(self, nodes: Sequence[Expr]) -> None:
        for node in (node for node in nodes if node not in self.scope):
            if self.uses[node] > 1:
                self.text(node)
            else:
                self.name_shared(node.args)

    @statement.register
    def _repeat(self, repeat: Repeat) -> None:
        self.block("loop {", repeat.body)
        if self.lines[-1].strip() == "continue;":
            del self.lines[-1]
        self.line("}")

    @statement.register
    def _jump(self, jump: Jump) -> None:
        self.shown = self.place
        self.line(f"{jump.to};")

    @statement.register
    def _barrier(self, barrier: Barrier) -> None:
        self.settle(lambda source: isinstance(source, Memory))
        self.line(f"{barrier.space}Barrier();")
