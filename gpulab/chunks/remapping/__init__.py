"""`gl.remap`: an array's values at fractional indices, chunk by chunk."""
