"""NVIDIA's GPUs: the driver, CuPy, streams, clocks and the compilers."""
