"""Graphs of small functions, in Dask's spec."""
