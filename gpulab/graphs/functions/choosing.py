"""Which engine runs a graph of functions."""

from functools import cached_property

from gpulab.backends.cuda.architectures import architecture
from gpulab.backends.cuda.gpus import Gpu
from gpulab.errors import GraphError
from gpulab.graphs.functions import costs
from gpulab.graphs.functions.engines.cpu import CpuEngine
from gpulab.graphs.functions.engines.elements import ElementsEngine
from gpulab.graphs.functions.engines.persistent import PersistentEngine, Schedule, best_schedule
from gpulab.graphs.functions.program import TaskProgram, Wiring
from gpulab.results import duration
from gpulab.runtime import devices
from gpulab.runtime.backend import Device


class Engines:
    """The ways to run one program with one wiring. Each is built when it is first needed."""

    def __init__(self, program: TaskProgram, wiring: Wiring, asked: str, device: Device) -> None:
        self.program, self.wiring, self.asked, self.device = program, wiring, asked, device
        self._elements: dict[tuple[Device, bool], ElementsEngine] = {}
        self._gpu = device if isinstance(device, Gpu) else None
        self._no_gpu = None if self._gpu else devices.why_cpu()

    @cached_property
    def cpu(self) -> CpuEngine:
        return CpuEngine(self.program, self.wiring)

    @cached_property
    def schedule(self) -> tuple[float, Schedule]:
        gpu = self._gpu
        assert gpu is not None
        return best_schedule(self.program, self.wiring, architecture(gpu.arch), gpu.sms)

    @cached_property
    def persistent(self) -> PersistentEngine:
        assert self._gpu is not None
        return PersistentEngine(self.schedule[1], self.wiring, self._gpu)

    def for_elements(self, device: Device, *, stepped: bool) -> CpuEngine | ElementsEngine:
        if not isinstance(device, Gpu):
            return self.cpu
        if (device, stepped) not in self._elements:
            engine = ElementsEngine(self.program, self.wiring, device, stepped=stepped)
            self._elements[device, stepped] = engine
        return self._elements[device, stepped]

    def choose(self, steps: int) -> tuple[CpuEngine | PersistentEngine, str]:
        """The engine for that many steps, and why."""
        if self.asked == "cpu":
            return self.cpu, "It was asked for."
        if self._gpu is None:
            return self.cpu, f"There is no GPU to use: {self._no_gpu}."
        if self.asked == "auto" and self.program.recursive:
            return self.cpu, "A task is recursive, and a GPU's threads have little stack."
        step_ns, schedule = self.schedule
        if self.asked == "persistent":
            return self.persistent, f"It was asked for, and runs as {schedule.scheme}."
        cpu_ns, gpu_ns = steps * costs.cpu_ns(self.program), steps * step_ns + costs.LAUNCH_NS
        estimates = f"an estimated {duration(cpu_ns / 1e3)} on the CPU and {duration(gpu_ns / 1e3)} on the GPU"
        if cpu_ns <= gpu_ns:
            return self.cpu, f"The graph is too narrow or too small for a GPU: {estimates}."
        if self._no_gpu is None:
            try:
                return self.persistent, f"It runs as {schedule.scheme}: {estimates}."
            except GraphError as error:
                self._no_gpu = error.message
        return self.cpu, self._no_gpu
