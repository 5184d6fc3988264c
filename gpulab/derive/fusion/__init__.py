"""Merges launches into kernels that give the same arrays. `grouping.fuse` is the way in."""
