"""Mends numba-cuda's LLVM IR where the GPU's answer would not be the CPU's.

NVVM works out `frem` from a rounded quotient, which makes 1 % 0.1 wrong and 1 % inf a NaN. And
CUDA's fmax and fmin skip a NaN, where Python's max and min keep the first unless the second wins.
"""

import re

_SUFFIXES = {"double": "", "float": "f"}
_NAME = r'(?:%"[^"]*"|[^\s,]+)'
_REMAINDER = re.compile(rf"= frem (?:\w+ )*(double|float) ({_NAME}), ({_NAME})")
_EXTREME = re.compile(
    rf'^( *%"([^"]*)") = call (double|float) @"__nv_f(max|min)f?"\(\3 ({_NAME}), \3 ({_NAME})\)',
    re.M,
)


def mended(module: str) -> str:
    module = _EXTREME.sub(_choice, module)
    for kind in sorted({found[0] for found in _REMAINDER.findall(module)}):
        if (name := _fmod(kind)) not in module:
            module += f"\ndeclare {kind} {name}({kind}, {kind})\n"
    return _REMAINDER.sub(
        lambda m: f"= call {m[1]} {_fmod(m[1])}({m[1]} {m[2]}, {m[1]} {m[3]})", module
    )


def _fmod(kind: str) -> str:
    return f'@"__nv_fmod{_SUFFIXES[kind]}"'


def _choice(call: re.Match[str]) -> str:
    result, name, kind, which, first, second = call.groups()
    wins, order = f'%"{name} wins"', "ogt" if which == "max" else "olt"
    return (
        f"{wins} = fcmp {order} {kind} {second}, {first}\n"
        f"{result} = select i1 {wins}, {kind} {second}, {kind} {first}"
    )
