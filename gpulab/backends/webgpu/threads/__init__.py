"""Lowers tiles to threads: a block is a workgroup, and each thread holds a few elements of a tile.

The result, in `code.py`, is scalar code that names no shading language.
"""
