"""Finds a launch's accesses out of bounds, much sooner than a whole check."""

import math
from contextlib import suppress

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.checker import Finding, check_launch
from gpulab.backends.cpu.checker.watch import Watch
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.sites import Site
from gpulab.backends.cpu.tracing import DataTrace, steering_arrays, trace
from gpulab.errors import LaunchError
from gpulab.frontend.grids import padded
from gpulab.measure.copies import host_arguments
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind, Op

_MAX_WORK = 2**27


def first_stray(call: TileCall) -> Finding | None:
    """A `bounds` finding that `gl.check` would make, if there is one."""
    grid, parameters = padded(call.grid), Parameters.of(call)
    watch = Watch(parameters, math.prod(grid), None)
    body = parameters.program.body
    constants = {op.results[0] for op in body.find(Kind.CONSTANT)}
    subtiles = (op.inputs[op.info.moves :] for op in body.find(Kind.SUBTILE))
    # A trace sees neither subtiles nor a list's items, nor whether a load's value is used.
    in_doubt = bool(parameters.tables) or not all(map(constants.issuperset, subtiles))

    def observe(op: Op, batch: Batch, site: Site) -> None:
        nonlocal in_doubt
        rank = len(watch.accesses[op].tile)
        in_doubt |= watch.bounds(op, batch, site, rank) is not None

    if trace(grid, parameters, observe).unseen and not watch.findings:
        arguments = host_arguments(call, steering_arrays(parameters))
        DataTrace(grid, Parameters(call.program(), arguments)).run(observe)
    findings = list(watch.findings.values())
    if in_doubt and not findings:
        with suppress(LaunchError):  # the trial itself reports a failed assertion
            findings = check_launch(
                call.program(), grid, lambda: host_arguments(call, call.arrays), True, _MAX_WORK
            ).findings
    return next((finding for finding in findings if finding.kind == "bounds"), None)
