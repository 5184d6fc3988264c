"""Runs a program with shadow state, to find what a GPU would hide."""

from gpulab.backends.cpu.checker.findings import KINDS, Finding
from gpulab.backends.cpu.checker.session import Checked, check_launch

__all__ = ["KINDS", "Checked", "Finding", "check_launch"]
