"""Runs a kernel on each chunk of a lazy array. Scheduling is Dask's or Cubed's job."""
