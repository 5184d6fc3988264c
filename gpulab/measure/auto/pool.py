"""All the configurations that an automatic search may try, each with a guess at its time."""

import itertools
import math
import random
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpulab.backends.cuda.architectures import Architecture
from gpulab.frontend.grids import sizes_of
from gpulab.measure.auto.estimates import clocks, guessed_needs
from gpulab.measure.auto.sizes import UNFIT, TileSizes
from gpulab.measure.auto.work import Work, work_of
from gpulab.measure.spaces import Config
from gpulab.tileir import Kind

SEARCHED_HINTS = ("occupancy", "num_worker_warps", "num_ctas")
_MAX_SHAPES = 2048  # sets of tile sizes; more are sampled
_MAX_TILE_BYTES = 2**18  # all the registers of an SM
_LEAST_TO_SHARE = 2**14  # the registers of an accumulator that is worth two SMs
_LEAST_IN_A_PRODUCT = 16  # tensor cores take no smaller tiles


@dataclass(frozen=True)
class Pool:
    """The configurations, of which the call's own is the first, and a guessed time for each.

    `places` has a row of coordinates for each, in which a distance of 1 is about a doubling.
    """

    configs: list[Config]
    places: np.ndarray
    guesses: np.ndarray


def pool_of(sizes: TileSizes, arch: Architecture, sms: int, tma: bool) -> Pool:
    """The pool for an NVIDIA GPU. `tma` says whether the untuned call's code uses TMA."""
    call, work = sizes.call, work_of(sizes.call)
    multiplies = bool(work.of_kind(Kind.MATMUL))
    shapes, blocks = shapes_of(sizes, _LEAST_IN_A_PRODUCT if multiplies else 1)
    own = {name: call.kernel.hints_for(arch.name).get(name) for name in SEARCHED_HINTS}
    hints = [own] + [each for each in _hints(multiplies, arch) if each != own]
    hints = [h for h in hints if all(h[name] == own[name] for name in h.keys() & call.args.keys())]

    doublings, many = scaled_work(sizes, shapes, blocks, len(hints))
    given = {name: np.tile([each[name] or 0 for each in hints], len(shapes)) for name in own}
    guesses = clocks(many, guessed_needs(many, arch, tma, given), arch, sms)
    usual = {"occupancy": 1, "num_worker_warps": 4, "num_ctas": 0.5}
    places = np.column_stack(
        [doublings, *(np.log2(np.maximum(given[k], n)) for k, n in usual.items())]
    )

    wanted = np.ones(len(guesses), bool)
    for size, _, _ in many.of_kind(Kind.MEMORY):
        wanted &= size <= _MAX_TILE_BYTES
        # Of two that look alike, the smaller compiles sooner and leaves a shorter tail.
        guesses = guesses * (1 + (not multiplies) * size / (8 * _MAX_TILE_BYTES))
    wanted[: len(hints)] = True
    shareable = [held >= _LEAST_TO_SHARE for _, _, held in many.of_kind(Kind.MATMUL)]
    wanted &= (given["num_ctas"] == (own["num_ctas"] or 0)) | np.any(shareable, 0)
    configs = [
        dict(zip(sizes.probes, shape, strict=True))
        | {name: value for name, value in each.items() if value != own[name] or value}
        for shape, each in itertools.compress(itertools.product(shapes, hints), wanted)
    ]
    return Pool(configs, places[wanted], guesses[wanted])


def scaled_work(
    sizes: TileSizes, shapes: list[tuple[int, ...]], blocks: list[int], repeats: int
) -> tuple[np.ndarray, Work]:
    """The doublings from the call's own sizes to each set, and its work. Each comes `repeats` times."""
    call, work = sizes.call, work_of(sizes.call)
    doublings = np.log2(np.array(shapes, float) / shapes[0]).repeat(repeats, 0)
    slopes = [
        work.slope(work_of(probe), probe.args[name] / call.args[name])
        for name, probe in sizes.probes.items()
    ]
    return doublings, work.scaled(doublings, slopes, np.repeat(blocks, repeats))


def shapes_of(sizes: TileSizes, least: int) -> tuple[list[tuple[int, ...]], list[int]]:
    """Sets of tile sizes, the call's own first, and the count of blocks with each."""
    call = sizes.call
    own = tuple(call.args[name] for name in sizes.probes)
    choices = [
        [n for n in _doublings(value, largest) if n >= min(least, value)]
        for value, largest in zip(own, sizes.largest.values(), strict=True)
    ]
    if math.prod(map(len, choices)) <= _MAX_SHAPES:
        shapes = list(itertools.product(*choices))
    else:  # values near the call's own are likelier
        draw = random.Random(0).choices
        columns = [
            draw(values, [0.7 ** abs(math.log2(n / value)) for n in values], k=_MAX_SHAPES)
            for values, value in zip(choices, own, strict=True)
        ]
        shapes = list(zip(*columns, strict=True))
    probes = [tuple(probe.args[name] for name in sizes.probes) for probe in sizes.probes.values()]
    blocks = {}
    for shape in (own, *probes, *shapes):
        with suppress(*UNFIT):
            args = dict(call.args) | dict(zip(sizes.probes, shape, strict=True))
            grid = call.given_grid(args) if callable(call.given_grid) else call.grid
            if (count := math.prod(sizes_of(grid))) or shape == own:
                blocks[shape] = count
    return list(blocks), list(blocks.values())


def _doublings(value: int, largest: int) -> list[int]:
    odd = value // (value & -value)
    return [odd << shift for shift in range(largest.bit_length()) if odd << shift <= largest]


def _hints(multiplies: bool, arch: Architecture) -> list[Config]:
    occupancies = (None, 2, 4) if multiplies else (None, 2, 4, 8, 16)
    rows: list[tuple] = list(itertools.product(occupancies, (None, 8), (None,)))
    if multiplies and int(arch.name[3:]) >= 90:
        rows += [(None, None, 2), (None, 8, 2)]
    return [dict(zip(SEARCHED_HINTS, row, strict=True)) for row in rows]
