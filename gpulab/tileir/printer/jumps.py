"""Finds `break` and `return` again. In a `for`, cuTile has turned each into a flag."""

from typing import NamedTuple

from gpulab.tileir.dataflow import break_flag, carried, exits_of, initial
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts


class Jumps(NamedTuple):
    """The exits that end a loop and those that end the kernel, and the values that they replace."""

    breaks: set[Op]
    returns: set[Op]
    flags: set[Value]


def jumps_of(facts: Facts, loop: Op) -> Jumps:
    """Finds the loop's jumps, and marks the tests of their flags as absorbed.

    Call it for enclosing loops first, since a `return` in an inner loop leaves through them.
    """
    jumps = Jumps({exit for exit in exits_of(loop) if exit.kind is Kind.BREAK}, set(), set())
    if loop.kind is Kind.FOR and (flag := break_flag(loop)):
        [test, *others] = _readers(facts, loop, flag)
        read_later = facts.users[loop.results[carried(loop).index(flag)]]
        setters = _setters(facts, loop, flag)
        if setters is not None and not others and not read_later and len(test.regions[1].ops) == 1:
            facts.absorbed.add(test)
            jumps.breaks.update(setters)
            jumps.flags.add(flag)
    for flag, result in zip(carried(loop), loop.results, strict=False):
        if (after := _return_after(facts, loop, result)) and not _readers(facts, loop, flag):
            setters = _setters(facts, loop, flag)
            if setters is not None and setters <= jumps.breaks:
                facts.absorbed.add(after)
                facts.returns |= setters
                jumps.returns.update(setters)
                jumps.flags.update((flag, result))
    return jumps


def _readers(facts: Facts, loop: Op, flag: Value) -> list[Op]:
    """The ops that do more with the flag than hand it on in its own place."""
    place, exits = carried(loop).index(flag), set(exits_of(loop))
    return [
        op
        for op in facts.users[flag]
        if op not in exits or op.inputs[place] is not flag or op.inputs.count(flag) > 1
    ]


def _setters(facts: Facts, loop: Op, flag: Value) -> set[Op] | None:
    """The exits that set it. None unless it starts as false and the other exits leave it alone."""
    place = carried(loop).index(flag)
    setters = {exit for exit in exits_of(loop) if exit.inputs[place] is not flag}
    to_true = all(facts.number(exit.inputs[place]) is True for exit in setters)
    return setters if to_true and facts.number(initial(loop)[place]) is False else None


def _return_after(facts: Facts, loop: Op, result: Value) -> Op | None:
    """The `if result: return` that follows the loop at once."""
    test = facts.sole_user(result, "if")
    if test is None or test is not facts.ops[facts.position[loop] + len(list(loop.walk()))]:
        return None
    yes, no = (region.ops for region in test.regions)
    return test if yes[0] in facts.returns and no[0].kind is Kind.YIELD else None
