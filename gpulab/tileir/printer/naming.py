"""Gives each variable a name. Two share one only if they are never alive at once."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpulab.tileir.printer.header import Header
from gpulab.tileir.printer.statements import (
    Block,
    Variable,
    key_of,
    keys_in,
    names_in,
    walk,
)

_Live = frozenset[str]


class _Clashes:
    """`of` has, for each variable, those that hold another value while it is alive."""

    def __init__(self, body: Block) -> None:
        self.of: dict[str, set[str]] = defaultdict(set)
        self._block(body, frozenset(), {})

    def _add(self, target: Variable, live: Iterable[str]) -> None:
        for key in live:
            if key != target.key:
                self.of[key].add(target.key)
                self.of[target.key].add(key)

    def _block(self, block: Block, live: _Live, jumps: Mapping[str, _Live]) -> _Live:
        """What is alive before the block, from what is after it and where its jumps land."""
        for s in reversed(block):
            targets = {target.key for target in s.targets}
            if s.form in ("break", "continue", "return"):
                live = jumps.get(s.form, frozenset())
            elif s.form == "if":
                live = frozenset().union(*(self._block(inner, live, jumps) for inner in s.blocks))
            elif s.form in ("for", "while"):
                head = live if s.form == "for" else frozenset()
                for _ in range(2):  # the second time, with all that the next turn needs
                    inside = self._block(s.blocks[0], head, {"break": live, "continue": head})
                    head |= inside - targets
                live = head
                for counter in s.targets:
                    self._add(counter, live)
            else:
                for place, target in enumerate(s.targets):
                    source = key_of(s.values[place]) if s.form == "copy" else None
                    self._add(target, (live - {source}) | targets)
                live -= targets
                for function in s.blocks:
                    live |= self._block(function, frozenset(), {})
            live = live.union(keys_in(s.values))
        return live


class Names:
    """`of` maps each variable's key, and each global that the source needs, to its name."""

    def __init__(self, variables: Mapping[str, Variable], header: Header, body: Block) -> None:
        statements = [*header.guards, *walk(body)]
        self._clashes = _Clashes(body).of
        self._block_of = {t: id(b) for b in _blocks(body) for s in b for t in s.targets}
        assigned = dict.fromkeys(v for s in statements for v in (*s.targets, *s.parameters))
        self._groups = {variable: [variable] for variable in assigned}
        for s in reversed(statements):
            for target, value in zip(s.targets, s.values, strict=False) if s.form == "copy" else ():
                if (source := variables.get(key_of(value) or "")) in assigned:
                    self._merge(target, source)

        self.of = {parameter.key: str(parameter.name) for parameter in header.annotations}
        self._taken = {header.name, *self.of.values()}
        self._users = {variable.name for variable in assigned}
        texts = [header.decorator, *filter(None, header.annotations.values())]
        texts += [value for s in statements for value in s.values]
        self.globals = sorted(set(names_in(texts)) - set(variables))
        for name in self.globals:
            self.of[name] = next(n for n in _numbered(name) if n not in self._taken)
            self._taken.add(self.of[name])
        self._holders: dict[str, list[Variable]] = defaultdict(list)
        for variable in assigned:
            if variable.key not in self.of:
                self._name(self._groups[variable])

    def _clash(self, first: list[Variable], second: list[Variable]) -> bool:
        keys = {variable.key for variable in second}
        return any(not keys.isdisjoint(self._clashes[variable.key]) for variable in first)

    def _merge(self, target: Variable, source: Variable) -> None:
        """Gives both variables one name to spare a copy, unless a user's name would be lost."""
        first, second = self._groups[target], self._groups[source]
        names = {variable.name for variable in first + second} - {None}
        if first is not second and len(names) <= 1 and not self._clash(first, second):
            first += second
            self._groups.update(dict.fromkeys(second, first))

    def _may_share(self, group: list[Variable], holders: list[Variable]) -> bool:
        """cuTile lets a name change its type only where no paths join."""
        both = group + holders
        one_type = len({variable.type for variable in both}) == 1
        one_block = len({self._block_of.get(variable) for variable in both}) == 1
        straight = one_block and not any(variable.joins for variable in both)
        one_scope = len({variable.local for variable in both}) == 1
        return not holders or (
            one_scope and (one_type or straight) and not self._clash(group, holders)
        )

    def _name(self, group: list[Variable]) -> None:
        wanted = next((variable.name for variable in group if variable.name), None)
        for name in _numbered(wanted) if wanted else _made_up(group[0].stem):
            if name in self._taken or (name != wanted and name in self._users):
                continue
            if self._may_share(group, self._holders[name]):
                break
        self._holders[name] += group
        if not wanted:
            self._taken.add(name)
        self.of.update((variable.key, name) for variable in group)


def _blocks(body: Block) -> list[Block]:
    return [body, *(inner for s in walk(body) for inner in s.blocks)]


def _numbered(name: str) -> Iterable[str]:
    return itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))


def _made_up(stem: str) -> Iterable[str]:
    return itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(2)))
