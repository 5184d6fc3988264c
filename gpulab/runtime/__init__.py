"""The core: arrays, devices, kernels, calls and the worker process. It imports no backend."""
