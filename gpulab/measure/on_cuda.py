"""A GPU's roof, from its nominal rates."""

from gpulab.backends.cuda.architectures import ARCHITECTURES
from gpulab.backends.cuda.gpus import Gpu
from gpulab.measure.roofline import Roof, peak_flops


def roof(gpu: Gpu, unit: tuple[str, bool], gb_per_s: float, tflops: float) -> Roof:
    rate = peak_flops(ARCHITECTURES[gpu.arch], *unit) * gpu.sms * gpu.clock_hz
    beyond = (
        "The count is of the kernel as written: the compiler may have dropped or shared work. "
        "A time of a few µs is also rough, and writes may end in the L2 cache."
    )
    return Roof(gpu.bytes_per_s / 1e9, rate / 1e12, f"{gpu.name}, nominal {unit[0]}", beyond)
