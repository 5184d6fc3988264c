"""Kernels that are made from other kernels. Each is printed as cuTile source."""
