"""`gl.autotune`: a kernel that tunes itself, and the table of what it has chosen."""
