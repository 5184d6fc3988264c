"""Tile IR: cuTile's bytecode, read into typed ops with source lines, and what they do to memory."""

from gpulab.tileir.ir import Op, Program, Region, TileType, Value, ViewType
from gpulab.tileir.kinds import Kind
from gpulab.tileir.reader import VERSION, read_program

__all__ = [
    "VERSION",
    "Kind",
    "Op",
    "Program",
    "Region",
    "TileType",
    "Value",
    "ViewType",
    "read_program",
]
