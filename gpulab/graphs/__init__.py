"""Task graphs: of small functions, in Dask's spec, or of recorded launches."""
