"""Makes a launch on another device than its arrays', through copies."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpulab.errors import LaunchError
from gpulab.measure.copies import Copy, assign
from gpulab.runtime import tensors
from gpulab.runtime.backend import Device
from gpulab.runtime.call import written_tensors
from gpulab.runtime.tile_call import TileCall


@contextmanager
def moved_to(device: Device, call: TileCall) -> Iterator[TileCall]:
    """Yields the call on copies on `device`, and copies its outputs back if nothing is raised."""
    written = list(filter(call.effects().written.__contains__, call.arrays))
    if locked := [array.name for array in written if array.read_only]:
        raise LaunchError(f"The kernel writes `{locked[0]}`, which is read-only. Pass a copy.")
    call.require_unmoved()
    moved = Copy(call, to=device).call
    yield moved
    tensors.note_writes([call.owners[place] for place in written_tensors(call)])
    copies = {array.name: array for array in moved.arrays}
    with call.device.current():
        for array in (each for each in written if each.size):
            assign(array.bits(), copies[array.name].bits())
        call.device.wait()
