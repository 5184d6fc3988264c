"""Python functions that C++ can call, CUDA C++ modules, and algorithms compiled around a function."""
