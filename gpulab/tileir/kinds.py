"""What the table of ops can say of an op."""

import math
from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal, NamedTuple


class Kind(Flag):
    """An op has one kind: `op.kind is Kind.FOR`. Groups follow them: `op.kind in Kind.LOOP`."""

    CONSTANT, IOTA, GRID, TILE_COUNT = auto(), auto(), auto(), auto()
    ARITHMETIC, COMPARISON, SELECT, CAST, BITCAST = auto(), auto(), auto(), auto(), auto()
    SHAPE, SUBTILE, REPACK, MATMUL, REDUCE, SCAN = auto(), auto(), auto(), auto(), auto(), auto()
    LOAD, STORE, UPDATE = auto(), auto(), auto()
    IF, FOR, WHILE = auto(), auto(), auto()
    YIELD, CONTINUE, BREAK, RETURN = auto(), auto(), auto(), auto()
    ASSERT, PRINT, ASSUME, DEPENDENCY = auto(), auto(), auto(), auto()
    TOKEN, ARRAY, VIEW = auto(), auto(), auto()  # in the bytecode, but in no program

    ELEMENTWISE = ARITHMETIC | COMPARISON | SELECT | CAST | BITCAST
    MOVE = SHAPE | SUBTILE
    FOLD = REDUCE | SCAN
    MEMORY = LOAD | STORE | UPDATE
    LOOP = FOR | WHILE
    CONTROL = IF | LOOP
    EXIT = YIELD | CONTINUE | BREAK | RETURN
    ADVICE = ASSUME | DEPENDENCY  # to the compiler: it changes no value
    EFFECT = STORE | UPDATE | ASSERT | PRINT


class Fold(NamedTuple):
    """What an op is called when it folds many elements, and the value that changes nothing."""

    what: str
    neutral: float


SUM, PRODUCT = Fold("sum", 0.0), Fold("product", 1.0)
MAX, MIN = Fold("max", -math.inf), Fold("min", math.inf)


@dataclass(frozen=True)
class OpInfo:
    opcode: int
    layout: str
    kind: Kind
    flops: int = 0  # for each element; comparisons, casts, signs and selections count for nothing
    rounds: Literal["once", "roughly"] | None = None  # "once" is the exact result, rounded
    fold: Fold | None = None
    absorbs: int | None = None  # an operand that decides the result alone, as 0 in a product
    moves: int = 0  # how many of the first operands have their elements moved; indices follow
