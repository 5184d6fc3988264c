"""The machine code that runs a batch of one op's tasks on the CPU.

It is written in LLVM's IR, since Numba would take longer over this loop than over most tasks. It is
`int64 run(int64* values, int32* reads, stride, first, count, lanes)`: each of `count` tasks reads the
slots in its row of `reads`, and writes those from `first` on, for each of `lanes` elements. The result
is `task * lanes + lane` for the one that failed, or -1.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types

from gpulab.callbacks import numba_internals
from gpulab.graphs.functions.values import BOOL, FLOAT

_NAME = "gpulab_batch"
_WORD, _SLOT = ir.IntType(64), ir.IntType(32)
_FORM = ir.FunctionType(_WORD, [_WORD.as_pointer(), _SLOT.as_pointer(), *[_WORD] * 4])


class BatchCode:
    """The function is at `address` while this lives. `data` comes from `written`."""

    def __init__(self, data: bytes) -> None:
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        # With an engine of its own, no name in it can meet one from another process.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(data.partition(b"\n")[2]))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address(_NAME)


def can_load(data: bytes) -> bool:
    """Whether this process has all that the code calls. LLVM would abort if it didn't."""
    return numba_internals.has_symbols(json.loads(data.partition(b"\n")[0]))


def written(compiled: Any, reads: Sequence[str], writes: Sequence[str], *, one_lane: bool) -> bytes:
    """Code that calls a function of Numba's.

    That for `one_lane` compiles sooner, and has none of the checks before a vectorised loop.
    """
    callee = numba_internals.CompiledCallee(compiled)
    function = ir.Function(callee.module, _FORM, _NAME)
    builder = ir.IRBuilder(function.append_basic_block())
    values, table, stride, first, count, lanes = function.args
    lanes = _WORD(1) if one_lane else lanes
    row = lambda slot: builder.gep(values, [builder.mul(slot, lanes)])
    with _counting(builder, count) as task:
        slots = builder.gep(table, [builder.mul(task, stride)])
        given = [builder.load(builder.gep(slots, [_WORD(n)])) for n in range(len(reads))]
        sources = [row(builder.sext(slot, _WORD)) for slot in given]
        own = builder.add(first, builder.mul(task, _WORD(len(writes))))
        targets = [row(builder.add(own, _WORD(n))) for n in range(len(writes))]
        with _counting(builder, lanes) as lane:
            words = [builder.load(builder.gep(source, [lane])) for source in sources]
            arguments = [_number(builder, *pair) for pair in zip(words, reads, strict=True)]
            failed, results = callee.call(builder, arguments)
            with builder.if_then(failed, likely=False):
                builder.ret(builder.add(builder.mul(task, lanes), lane))
            for target, (kind, result), wanted in zip(targets, results, writes, strict=True):
                wide = types.float64 if wanted == FLOAT else types.int64
                number = callee.context.cast(builder, result, kind, wide)
                builder.store(builder.bitcast(number, _WORD), builder.gep(target, [lane]))
    builder.ret(_WORD(-1))
    code, symbols = callee.object_code(_NAME)
    return json.dumps(symbols).encode() + b"\n" + code


def _number(builder: Any, word: Any, kind: str) -> Any:
    if kind == FLOAT:
        return builder.bitcast(word, ir.DoubleType())
    return builder.icmp_signed("!=", word, _WORD(0)) if kind == BOOL else word


@contextmanager
def _counting(builder: Any, count: Any) -> Iterator[Any]:
    """A loop from 0, which takes at least one turn."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    (turn := builder.phi(_WORD)).add_incoming(_WORD(0), before)
    yield turn
    turn.add_incoming(following := builder.add(turn, _WORD(1)), builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)
