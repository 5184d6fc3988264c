"""`gl.export`: a kernel's own source, with all that it uses, as a module that needs no gpulab."""
