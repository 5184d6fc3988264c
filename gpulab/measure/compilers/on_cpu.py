"""A search on the host's arrays prepares for an NVIDIA GPU, so it asks that GPU's compiler."""

from gpulab.measure.compilers.on_cuda import Tileiras

compiler = Tileiras
