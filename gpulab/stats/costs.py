"""`gl.objective`: a function's sum over data, as a plain function for another library's minimiser."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpulab.callbacks.python_code import PythonCode
from gpulab.runtime import devices
from gpulab.runtime.backend import Device
from gpulab.runtime.transfer import to_numpy
from gpulab.stats import arguments, fit_data, objectives


class Objective:
    """A cost function. `gl.objective` returns it.

    `cost(p)` is the sum at the parameters `p`, as a float. They may also come one by one, as in
    `cost(0.0, 1.0)`.

    Attributes:
        errordef: The cost's rise at one standard error, which iminuit reads. It is 0.5, as for a
            negative log-likelihood. Set it to 1 for a χ².

    Example:
        >>> cost = gl.objective(lambda p: (p[0] - p[1]) ** 2)
        >>> cost.errordef = 1
        >>> cost([3.0, 1.0]), cost(3.0, 1.0)
        (4.0, 4.0)
    """

    errordef = 0.5

    def __init__(self, nll: Callable[..., float], rows: Any, device: Device) -> None:
        self._nll, self._rows, self._device = nll, rows, device
        # This also waits until the rows are whole, so that any stream may read them later.
        self._first_row = () if rows is None else (to_numpy(rows[:1])[0],)
        self._latest: tuple[PythonCode, int, Callable[[np.ndarray], float]] | None = None

    def __call__(self, p: Any, *more: float) -> float:
        """The sum at these parameters, as in `cost([0.0, 1.0])` or `cost(0.0, 1.0)`."""
        code, point = objectives.guarded(self._nll), arguments.parameters((p, *more) if more else p)
        with objectives.working_on(self._device) as part:
            if (latest := self._latest) is None or latest[:2] != (code, len(point)):
                objectives.try_once(code, point, *self._first_row)
                if self._rows is None:
                    work = part.value_at(code)
                else:
                    work = part.sum_at(code, self._rows, len(point), self._device)
                latest = self._latest = code, len(point), work
            return latest[2](point)

    def __reduce__(self) -> tuple:
        return objective, (self._nll, self._rows), {"errordef": self.errordef}

    def __repr__(self) -> str:
        rows = "" if self._rows is None else f" over {len(self._rows):,} rows"
        return f"<objective {self._nll.__name__}{rows} on {self._device.place}>"


def objective(nll: Callable[..., float], data: Any = None, columns: Any = None) -> Objective:
    """A cost function for iminuit or SciPy, which is summed on the data's device.

    Args:
        nll: `nll(p, row)` is one row's term, such as its negative log-likelihood. With no data,
            the cost is `nll(p)`, on the CPU.
        data: An array of rows; a row of 1-D data is a scalar. It is copied on its device, so
            later changes to it don't reach the cost.
        columns: In place of `data`, 1-D arrays of one length: `row[i]` is from `columns[i]`.

    Returns:
        `cost`, where `cost(p)` is the float64 sum as a float. Its `errordef` is 0.5; set it to 1
        for a χ². The first call compiles. `scipy.optimize.minimize` takes it as iminuit does.

    Example:
        >>> import iminuit
        >>> cost = gl.objective(lambda p, x: (x - p[0]) ** 2 / 2, data=gl.xp.arange(5.0))
        >>> cost([2.0])
        5.0
        >>> round(iminuit.Minuit(cost, [1.0]).migrad().minos().values[0], 2)
        2.0
    """
    code, arrays = objectives.guarded(nll), fit_data.named_arrays(data, columns)
    code.require_arity(2 if arrays else 1)
    code.refuse_exceptions()
    if not arrays:
        return Objective(nll, None, devices.host())
    with objectives.working_on(device := fit_data.device_among(arrays)):
        return Objective(nll, fit_data.rows_of(arrays, device, copy=True), device)
