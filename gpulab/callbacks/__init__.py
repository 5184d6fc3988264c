"""Python functions that C++ can call, and CUDA C++ modules."""
