"""One checked run of a launch, sampled if it is large."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.checker.findings import Finding, subscript
from gpulab.backends.cpu.checker.ordering import Ordering
from gpulab.backends.cpu.checker.races import PLAIN_WRITE, sort_of
from gpulab.backends.cpu.checker.steps import Checking, OutOfWork
from gpulab.backends.cpu.checker.watch import NotFinite, Watch
from gpulab.backends.cpu.footprint import Footprint
from gpulab.backends.cpu.machine import Hang, Machine
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.sites import Site
from gpulab.backends.cpu.tracing import trace
from gpulab.frontend.grids import Grid
from gpulab.runtime.arrays import Argument, Array
from gpulab.tileir import Op, Program

# No further batch starts after this many elements were computed, or stamped in the shadow.
MAX_WORK = 2**32
MAX_SHADOWED = 2**24


@dataclass(frozen=True)
class Checked:
    """`final(buffer)` marks the elements that hold the whole launch's answer. None is all.

    `padded` has the loads that made use of their padding, with its value. `skipped` marks, by
    name, the elements that the data told the kernel to leave. `not_finite` and `first_nan` are
    described in `Watch`.
    """

    findings: list[Finding]
    notes: list[str]
    padded: dict[Op, float | None]
    skipped: dict[str, np.ndarray]
    coverage: float
    ended: bool
    final: Callable[[Array], np.ndarray | None]
    not_finite: dict[str, NotFinite]
    first_nan: int


def check_launch(
    program: Program,
    grid: Grid,
    fresh: Callable[[], Sequence[Argument]],
    limit_turns: bool,
    max_work: float = math.inf,
    seek_nan: bool = False,
) -> Checked:
    """`fresh` gives arguments that hold their first values. The run changes the last it gave.

    With `max_work`, in elements computed, the run also stops in the middle of a block.
    """
    given = limit_turns, max_work, seek_nan
    run = _CheckedRun(Parameters(program, fresh()), grid, None, *given)
    accesses = run.watch.accesses.values()
    if (
        any(finding.kind == "race" for finding in run.watch.findings.values())
        and any(access.acquires for access in accesses)
        and any(access.releases for access in accesses)
    ):
        # Following releases is slow, so it is done only if they might explain a conflict.
        run = _CheckedRun(Parameters(program, fresh()), grid, Ordering(), *given)
    findings = [*run.watch.findings.values(), *([run.hang] if run.hang else run.unwritten())]
    watch, reach = run.watch, (run.coverage, run.ended, run.final)
    return Checked(
        findings, run.notes, watch.padded, run.skipped, *reach, watch.not_finite, watch.first_nan
    )


class _CheckedRun:
    def __init__(
        self,
        parameters: Parameters,
        grid: Grid,
        ordering: Ordering | None,
        limit_turns: bool,
        max_work: float,
        seek_nan: bool,
    ) -> None:
        self.parameters, self.grid, self.max_work = parameters, grid, max_work
        self.notes: list[str] = []
        self.skipped: dict[str, np.ndarray] = {}
        self.watch = Watch(parameters, math.prod(grid), ordering)
        self.watch.sought = seek_nan
        lowering = Checking(self.watch, limit_turns, max_work)
        self.machine = Machine(lowering.code(), grid, parameters)
        self.in_order = any(map(lowering.synchronizes, parameters.program.body.ops))
        self.hang: Finding | None = None
        self.ended = False
        try:
            self.machine.run(self.machine.sample(self._spent, self.in_order))
            self.ended = True
        except OutOfWork:
            pass
        except Hang as hang:
            self.hang = Finding("hang", hang.location, None, hang.message, blocks=(hang.block,))
        self.coverage = self.machine.started / math.prod(grid) if all(grid) else 1.0

    def _spent(self) -> bool:
        work = min(MAX_WORK, self.max_work / 4)
        return self.watch.work > work or self.watch.shadowed > MAX_SHADOWED

    def _only_stored(self, buffer: Array) -> Op | None:
        """The first store to an array that is never read and never updated atomically."""
        watch, group = self.watch, self.watch.shadows.get(buffer)
        ops = [
            op
            for op, targets in self.parameters.targets.items()
            if group and any(watch.shadows.get(target) is group for target in targets)
            and (buffer in targets or watch.accesses[op].reads)
        ]  # fmt: skip
        plain = all(
            sort_of(watch.accesses[op]) == PLAIN_WRITE and not watch.accesses[op].reads
            for op in ops
        )
        return ops[0] if ops and plain else None

    def final(self, buffer: Array) -> np.ndarray | None:
        if self.coverage == 1 or buffer not in self.watch.shadows:
            return None
        if self.in_order:  # later blocks might have changed anything
            return np.zeros(buffer.shape, bool)
        return self.watch.shadows[buffer].written(buffer)

    def unwritten(self) -> Iterator[Finding]:
        steered = self.parameters.steered()
        for buffer in self.parameters.buffers if self.ended else ():
            store = self._only_stored(buffer)
            written = self._written(buffer) if store and buffer.size else None
            if store and written is not None:
                element = tuple(map(int, np.unravel_index(written.argmin(), buffer.shape)))
                count = buffer.size - int(np.count_nonzero(written))
                fact = (
                    f"{count:,} of the {buffer.size:,} elements of `{buffer.name}` are never "
                    f"written; the first is {subscript(buffer.name, element)}."
                )
                if buffer in steered:
                    self.notes.append(f"{fact} The data decides which, so that is no finding.")
                    self.skipped[buffer.name] = ~written
                    continue
                message = (
                    f"{fact} The tiles must cover each axis: size the grid with ct.cdiv, and "
                    "check the store's index."
                )
                yield Finding(
                    "unwritten", store.location, buffer.name, message, element, count=count
                )

    def _written(self, buffer: Array) -> np.ndarray | None:
        """None if every element is known to be written, or if a sample can't tell."""
        own = self.watch.shadows[buffer]
        if self.coverage == 1:
            return None if own.all_written(buffer) else own.written(buffer)
        if sum(shadow is own for shadow in self.watch.shadows.values()) > 1:
            return None
        footprint = Footprint(buffer)

        def observe(op: Op, batch: Batch, site: Site) -> None:
            if site.buffer is buffer:
                footprint.add(site)

        unseen = trace(self.grid, self.parameters, observe).unseen
        if any(buffer in self.parameters.targets[op] for op in unseen):
            return None
        touched = None if footprint.count() == buffer.size else footprint.touched()
        return None if touched is None or touched.all() else touched
