"""Tuned kernels to read and copy. This is not a stable API.

Each module has a kernel, and `bind(...)`, which gives its Call with settings tuned on an H100.
The exception is `median`, which calls CUB on each chunk of a lazy array.
"""
