"""Which sizes a sweep tries, and how it shrinks those that fail."""

import itertools
import math
import operator
import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpulab.errors import LaunchError
from gpulab.measure.size_edges import SMALL, Domains, Edges, Sizes, at_least

MAX_ELEMENTS = 2**26
_FORMS = "a pair (lowest, highest), a range, a list or one integer"


def domains_of(sizes: Any) -> dict[str, Sequence[int]]:
    if not isinstance(sizes, Mapping) or not sizes or not all(isinstance(n, str) for n in sizes):
        raise LaunchError('`sizes` maps each name to its values, as in sizes={"n": (1, 5000)}.')
    return {name: _domain(f"sizes[{name!r}]", given) for name, given in sizes.items()}


def _domain(what: str, given: Any) -> Sequence[int]:
    domain: Sequence[int]
    try:
        if isinstance(given, range):
            domain = given if given.step > 0 else given[::-1]
        elif isinstance(given, tuple) and len(given) == 2:
            domain = range(operator.index(given[0]), operator.index(given[1]) + 1)
        else:
            many = hasattr(given, "__len__") and not isinstance(given, str | bytes)
            domain = sorted(set(map(operator.index, given if many else [given])))
    except TypeError:
        raise LaunchError(f"{what} is {given!r}. Give {_FORMS}, in whole numbers.") from None
    if not domain:
        raise LaunchError(f"{what} is {given!r}, which holds no size. Give {_FORMS}.")
    if domain[0] < 0 or domain[-1] >= 2**62:
        raise LaunchError(f"{what} is {given!r}, but a size lies between 0 and 2**62.")
    return domain


def planned(edges: Edges, count: int, seed: int) -> tuple[list[Sizes], list[Sizes]]:
    """Up to `count` sets of sizes to try, the smallest first, and those left out as too large."""
    domains = edges.domains
    if math.prod(map(len, domains.values())) <= count:
        rows = itertools.product(*domains.values())
        wanted: Iterator[Sizes] = (dict(zip(domains, row, strict=True)) for row in rows)
    else:
        wanted = _wanted(edges, count, random.Random(seed))
    lowest = {name: domain[0] for name, domain in domains.items()}
    plan, large = [lowest], []
    for sizes in wanted:
        if edges.elements(sizes) > MAX_ELEMENTS:
            large.append(sizes)
        elif len(plan) < count and sizes not in plan:
            plan.append(sizes)
    return sorted(plan, key=lambda sizes: (edges.elements(sizes), *sizes.values())), large


def _wanted(edges: Edges, count: int, chance: random.Random) -> Iterator[Sizes]:
    """Each size at its edges in turn, then several at edges together, and some from anywhere."""
    domains = edges.domains
    whole = {n: at_least(d, max(edges.tiles[n], default=16)) for n, d in domains.items()}
    # Two blocks, the second ragged, and no two sizes alike: that hides the fewest mistakes.
    usual = {
        name: at_least(domain, min(whole[name], 256) + 3 + 2 * place)
        for place, (name, domain) in enumerate(domains.items())
    }
    yield from (_fitted(edges, sizes) for sizes in (usual, whole))
    alone = (
        [_fitted(edges, usual | {name: n}, name) for n in values]
        for name, values in edges.values.items()
    )
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*alone)))
    yield from itertools.islice(in_turn, count * 3 // 4)
    yield _fitted(edges, {name: domain[-1] for name, domain in domains.items()})
    for _ in range(2 * count):
        yield _fitted(edges, {name: chance.choice(each) for name, each in edges.values.items()})
        yield _fitted(edges, {name: _any_of(domain, chance) for name, domain in domains.items()})


def _any_of(domain: Sequence[int], chance: random.Random) -> int:
    """A random value. Half are spread evenly over the domain, and half over orders of magnitude."""
    if chance.random() < 0.5:
        return chance.choice(domain)
    return domain[min(int((len(domain) + 1) ** chance.random()), len(domain)) - 1]


def _fitted(edges: Edges, sizes: Sizes, kept: str | None = None) -> Sizes:
    """Halves the largest size other than `kept`, again and again, until the arrays are small."""
    sizes = dict(sizes)
    while edges.elements(sizes) > SMALL:
        lower = {
            name: max(n for n in (domain[0], at_least(domain, sizes[name] // 2)) if n < sizes[name])
            for name, domain in edges.domains.items()
            if name != kept and sizes[name] > domain[0]
        }
        if not lower:
            break
        name = max(lower, key=sizes.__getitem__)
        sizes[name] = lower[name]
    return sizes


def shrunk(edges: Edges, sizes: Sizes, fails: Callable[[Sizes], bool]) -> Sizes:
    """Lowers the sizes, together and one by one, for as long as they still fail."""
    before = None
    while sizes != before:
        before, halved = sizes, _halved(edges.domains, sizes)
        if halved != sizes and fails(halved):
            sizes = halved
            continue
        for name in edges.domains:
            sizes = sizes | {name: _lowest(edges, sizes, name, fails)}
    return sizes


def _halved(domains: Domains, sizes: Sizes) -> Sizes:
    return {name: domain[bisect_left(domain, sizes[name]) // 2] for name, domain in domains.items()}


def _lowest(edges: Edges, sizes: Sizes, name: str, fails: Callable[[Sizes], bool]) -> int:
    """A low value of the size `name` that still fails.

    Failures come and go with the tiles, so it tries the edges from below before it bisects.
    """
    domain = edges.domains[name]
    passing, failing = -1, bisect_left(domain, sizes[name])
    for value in sorted(n for n in edges.values[name] if n < sizes[name]):
        if fails(sizes | {name: value}):
            failing = bisect_left(domain, value)
            break
        passing = bisect_left(domain, value)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if fails(sizes | {name: domain[middle]}):
            failing = middle
        else:
            passing = middle
    return domain[failing]
