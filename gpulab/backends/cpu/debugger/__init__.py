"""Runs one block of a probed program, to see its values and where a NaN or an infinity starts."""
