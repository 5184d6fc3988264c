"""The core: kernels, calls, arrays, devices and the worker process."""
