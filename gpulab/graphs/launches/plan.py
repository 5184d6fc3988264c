"""The plan of a graph of recorded launches."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

from gpulab.errors import DeviceError, Error, GraphError
from gpulab.frontend.pytorch import uncompiled
from gpulab.graphs.dag import Dag
from gpulab.graphs.launches import recording
from gpulab.graphs.plan import Plan
from gpulab.runtime import devices, tensors
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call

_SHOWN_REFUSALS = 20


class LaunchPlan(Plan):
    """`calls` has the launches that a run makes, in order. It keeps their arrays alive."""

    def __init__(
        self,
        recorded: Sequence[Call],
        keys: Sequence[int],
        engine: str,
        fuse: bool = False,
        scratch: Sequence[Any] = (),
    ) -> None:
        device = _device(calls := [recorded[key] for key in keys], engine)
        self.calls = [call.on({}) for call in calls]
        for key, call in zip(keys, self.calls, strict=True):
            try:
                call.prepare()
            except DeviceError:
                raise
            except Error as error:
                raise GraphError(
                    f"Launch {key} ({call.kernel.__name__}) can't run: {error.message}",
                    error.location,
                ) from None
        self._places = tensors.places_of(array for call in self.calls for array in call.arrays)
        # If a tensor is given other memory, a second one keeps the old for the work in flight.
        self._aliases = [tensor.detach() for tensor, *_ in self._places]
        self.dag, remark = self._arranged(recorded, keys, device, fuse, scratch)
        self._engine = _engine_for(device)(self.calls, self.dag, device, self._aliases)
        self.engine, self.reason = self._engine.name, f"{self._engine.reason} {remark}".strip()

    def _arranged(
        self,
        recorded: Sequence[Call],
        keys: Sequence[Hashable],
        device: Device,
        fuse: bool,
        scratch: Sequence[Any],
    ) -> tuple[Dag, str]:
        """Puts the merged launches in `calls`. Returns their graph, and a remark on the fusion."""
        if scratch or (fuse and self.calls):
            from gpulab.derive.fusion.grouping import require_written_first
            from gpulab.graphs.launches import fusing

            arrays = fusing.scratch_arrays(scratch, device)
            fusing.require_used(arrays, recorded)
            if fuse:
                self.calls, dag = fusing.fused(self.calls, keys, arrays)
                return dag, fusing.summary(len(keys), len(dag))
            require_written_first(self.calls, keys, arrays)
        return recording.launch_dag(self.calls, keys), ""

    def __str__(self) -> str:
        dag: Any = self.dag
        sentences = dag.refusal_sentences(lambda task: f"{dag.keys[task]} ({dag.name(task)})")
        lines = (f"Launches {each}" for each in islice(sentences, _SHOWN_REFUSALS))
        rest = len(dag.refusals) - _SHOWN_REFUSALS
        more = [f"plan.dag.refusals has {rest:,} more."] * (rest > 0)
        return "\n".join([self.summary, *lines, *more])

    @uncompiled
    def run(
        self,
        inputs: Mapping[Hashable, Any] | None = None,
        *,
        trace: bool = False,
        live: bool = False,
    ) -> None:
        if inputs:
            raise GraphError(recording.NO_INPUTS)
        if self._places:
            tensors.require_unmoved(self._places)
        if recording.is_recording.get():
            for call in self.calls:
                call()
        elif trace or live:
            self._traced(lambda: self._engine.start_traced(live), live)
        else:
            self._engine.launch()


def _engine_for(device: Device) -> Any:
    return device.backend.part_of(__package__).engine


def _device(calls: Sequence[Call], engine: str) -> Device:
    places = {call.device for call in calls}
    if len(places) > 1:
        names = " and ".join(sorted(device.place for device in places))
        raise GraphError(f"The launches are on {names}. A graph has one device.")
    device = (
        places.pop() if places else devices.host() if engine == "cpu" else devices.default_device()
    )
    device.require_xp("A recorded graph")
    if engine == "persistent":
        raise DeviceError(
            'The persistent engine runs small functions, not recorded launches. Use engine="auto".'
        )
    if engine == "cuda-graph" and _engine_for(device).name != engine:
        reason = devices.why_cpu() or "these launches' arrays are in the host's memory"
        raise DeviceError(f"The cuda-graph engine needs arrays on a GPU, but {reason}.")
    if engine == "cpu" and _engine_for(device).name != engine:
        raise DeviceError("The cpu engine needs NumPy arrays, and these launches' are on a GPU.")
    return device
