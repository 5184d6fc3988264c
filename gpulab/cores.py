"""How many threads can work at once."""

import os


def count() -> int:
    """The cores that this thread may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
