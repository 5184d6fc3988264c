"""Graphs of small functions, in Dask's spec.

`spec` reads the graph, `lowering` makes a `TaskProgram` of it, and one of `engines` runs that. A
word is a number as 64 bits, and its kind says whether it is a float, an int or a bool. A slot is
the number of a word in a program. An op is a function with its arguments' kinds. A lane is one of
the things that are computed side by side: a GPU's thread, or an element of `map` on the CPU.
"""
