"""Graphs of recorded launches."""
