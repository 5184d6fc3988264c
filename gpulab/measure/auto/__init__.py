"""`gl.tune(call, "auto")`: finds what may be tuned, and searches it with a guide."""
