"""Compares an answer with the right one, and says where and how they differ."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpulab.backends.cpu.checker import Checked
from gpulab.backends.cpu.checker.findings import Finding, line_of, subscript
from gpulab.backends.cpu.noise import Noise
from gpulab.backends.cpu.parameters import Parameters
from gpulab.errors import Location
from gpulab.measure import closeness
from gpulab.measure.auto.reach import unread_part
from gpulab.measure.closeness import Precision, Tolerance, wrong_elements
from gpulab.measure.debugger import Origin
from gpulab.measure.expecting import Expected
from gpulab.measure.origins import OriginFinder
from gpulab.measure.tile_map import visitors_of, writers_of
from gpulab.runtime.arrays import Array
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import numbers, to_numpy
from gpulab.tileir import Kind
from gpulab.tileir.edges import EdgeFlow
from gpulab.tileir.padding import cure_for, spoiled_by

_HEAT_CELLS = 64
_AMPLIFIED = (
    "If the kernel amplifies rounding, as an iteration may, give gl.check `rtol` and `atol`."
)
_MASK = "If it does, mask those elements with ct.where."
_UNDEFINED = (
    "Look for undefined behaviour, such as an integer overflow or a false assumption. With none, "
    "the compiler may be at fault: see whether other hints or tiles change the GPU's answer."
)


class Comparer:
    """Gathers `findings` and `notes`. `traced` has the origins of findings, by message."""

    def __init__(self, call: TileCall, precision: Precision, checked: Checked) -> None:
        self.call, self.precision, self.checked = call, precision, checked
        self.origins = OriginFinder(call, checked)
        self.unordered = {buffer.name for buffer in Parameters.of(call).unordered()}
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.traced: dict[str, Origin] = {}

    @cached_property
    def noise(self) -> Noise:
        return closeness.noise_of(self.call)

    def compare(
        self, array: Array, right: Expected, from_cpu: bool, only: np.ndarray | None = None
    ) -> None:
        """`right` is the user's, or else the CPU backend's. `only` marks the elements to compare."""
        name, source = array.name, "the CPU's" if from_cpu else "`expect`"
        got, expected = numbers(to_numpy(array.bits()), array.dtype), right.values
        compared = right if only is None else replace(right, values=expected[only])
        tolerance = self.precision.tolerance(array.dtype, compared)
        if only is not None:
            expected = np.where(only, expected, got)
        wrong = beyond_tight = wrong_elements(got, expected, tolerance)
        if not wrong.any():
            return
        skipped = self.checked.skipped.get(name)
        if name in self.unordered and closeness.only_reordered(got, expected, tolerance, skipped):
            self.notes.append(f"`{name}` has the right values, in the order of its atomics.")
            return
        if self.precision.atol is None:
            tolerance = replace(tolerance, slack=closeness.slack_for(self.noise, name, expected))
            wrong = wrong_elements(got, expected, tolerance)
        factor = closeness.common_factor(got, expected, tolerance)
        shown = wrong if wrong.any() else beyond_tight
        element = _worst(got, expected, shown)
        worst = f"{subscript(name, element)}: {got[element]!s}, not {expected[element]!s}"
        if not (wrong.any() or factor):
            lost = abs(float(got[element]) - float(expected[element])) > np.nanmax(abs(expected))
            self.notes.append(
                f"`{name}` differs from {source} by no more than the kernel's rounding explains"
                f"{self._coarsest()}. The worst is {worst}."
                + " That is more than any right value, so no digit can be trusted."
                * bool(lost)
            )
            return
        count = int(np.count_nonzero(shown))
        allowed = tolerance.atol + (0 if tolerance.slack is None else tolerance.slack[element])
        fact = (
            f"{count:,} of the {shown.size:,} elements of `{name}` differ from {source} "
            f"(rtol {tolerance.rtol:.2g}, atol {allowed:.2g})."
        )
        location, blocks = writers_of(self.call, name, element)
        written, origin = f" Block {blocks[0]} wrote it." if blocks else "", None
        if not from_cpu and not np.isfinite(got[element]):
            origin = self.origins.of_element(name, element, float(got[element]), shown)
        if origin:
            location, blocks = origin.location or location, (origin.block,) if origin.block else ()
            written, cure = "", origin.message
        elif factor:
            cure = f"As a whole it is {closeness.times(factor)} {source}, which rounding doesn't explain."
        elif from_cpu:
            cure = _UNDEFINED if tolerance.slack is None else f"{_AMPLIFIED} {_UNDEFINED}"
        else:
            hint = self._hint(name, element, location, got, expected, shown, tolerance)
            cure = (
                hint or right.caveat(name) or "Compare the kernel's steps with those of `expect`."
            )
        message = f"{fact} The worst is {worst}.{written} {cure}"
        if origin:
            self.traced[message] = origin
        self.findings.append(
            Finding("mismatch", location, name, message, element, blocks, count, _heat(shown))
        )

    def _coarsest(self) -> str:
        op = closeness.coarsest_rounding(self.call.program())
        return (
            f" (line {op.location.line} rounds to {op.type.element})" if op and op.location else ""
        )

    def _hint(
        self,
        name: str,
        element: tuple[int, ...],
        store: Location | None,
        got: np.ndarray,
        expected: np.ndarray,
        wrong: np.ndarray,
        tolerance: Tolerance,
    ) -> str:
        """A likely cause of the mismatch, if the wrong values point to one, and else ""."""
        visitors = visitors_of(self.call, name, element)
        if visitors.complete and not visitors.writers:
            return "No block writes it: check the grid and the store's index."
        if added := self._added_to(name, element, float(got[element]) - float(expected[element])):
            return added
        x, y = (closeness.spaced(each[wrong], 2**16) for each in (got, expected))
        near = Tolerance(max(tolerance.rtol, 1e-3), tolerance.atol)
        if tolerance.slack is not None:
            near = replace(near, slack=closeness.spaced(tolerance.slack[wrong], 2**16))

        def fits(guess: np.ndarray) -> bool:
            # Within a wide slack anything is near, so the guess must also explain the error.
            misses = wrong_elements(x, guess, near) | (abs(x - guess) > 0.5 * abs(x - y))
            return bool(misses.mean() < 0.02)

        with np.errstate(all="ignore"):
            factor, offset = float(x @ y / (y @ y)), float(np.median(x - y))
            if fits(-y):
                return "The wrong values have the wrong sign."
            if len(np.unique(y)) > 3 and closeness.only_reordered(
                got[wrong], expected[wrong], tolerance
            ):
                return "They are the right values in the wrong places: check the indices."
            pattern = ""
            if not np.isfinite(x).all() and np.isfinite(y).all():
                pattern = "Look for an overflow, or for an operation such as 0 / 0 or inf - inf."
            elif not x.any():
                pattern = "The wrong values are all zero."
            elif x.size > 3 and fits(factor * y):
                pattern = f"The wrong values are {closeness.times(factor)} the right ones."
            elif x.size > 3 and fits(y + offset):
                pattern = (
                    f"The wrong values are {abs(offset):.3g} too {'high' if offset > 0 else 'low'}."
                )
        unread = unread_part(self.call)
        return " ".join(filter(None, (pattern, unread, self._padding(store, guess=not unread))))

    def _added_to(self, name: str, element: tuple[int, ...], excess: float) -> str:
        """Says so if atomics update the array, and it is off by just what the element held."""
        targets = Parameters.of(self.call).targets
        updated = {
            each.name: each for op in targets if op.kind is Kind.UPDATE for each in targets[op]
        }
        if array := updated.get(name):
            before = float(numbers(to_numpy(array.bits()), array.dtype)[element])
            if math.isclose(before, excess, rel_tol=0.01):
                return f"It is off by the {before:g} that it held before the launch: zero `{name}` first."
        return ""

    def _padding(self, store: Location | None, guess: bool) -> str:
        """Names a load whose padding may spoil a later result, such as a maximum, with a cure.

        Without `guess`, the padding must be known to spoil it.
        """
        edges = EdgeFlow(self.call.program())
        # A kernel that masks has probably dealt with what can't be followed.
        guess = guess and all(op.kind is not Kind.SELECT for op in edges.flow.ops)
        for load, value in self.checked.padded.items():
            spoiled = value is not None and spoiled_by(edges, load, value)
            if spoiled and (spoiled.certain or guess):
                return (
                    f"The load on {line_of(load.location, store)} pads with {value:g}, and that "
                    f"{'counts' if spoiled.certain else 'may count'} in the {spoiled.what} "
                    f"on {line_of(spoiled.op.location, store)}. "
                    f"{cure_for(edges, load) if spoiled.certain else _MASK}"
                )
        return ""


def _worst(got: np.ndarray, expected: np.ndarray, among: np.ndarray) -> tuple[int, ...]:
    with np.errstate(all="ignore"):
        errors = abs(got[among].astype(np.float64) - expected[among])
    place = np.flatnonzero(among)[np.nan_to_num(errors, nan=np.inf).argmax()]
    return tuple(map(int, np.unravel_index(place, among.shape)))


def _heat(wrong: np.ndarray) -> np.ndarray:
    """The share of wrong elements in each cell. Leading axes are stacked as rows."""
    heat = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    for axis, length in enumerate(heat.shape):
        starts = np.arange(0, length, -(-length // _HEAT_CELLS))
        sizes = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        heat = np.add.reduceat(heat, starts, axis, np.float32) / sizes
    heat.flags.writeable = False
    return heat
