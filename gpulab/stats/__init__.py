"""Fits, integrals and samples, compiled around a Python function."""
