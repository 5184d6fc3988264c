"""Tells how far a long write has come."""

import sys
import time
from dataclasses import dataclass

from gpulab import events

QUIET_S = 2.0  # a shorter run prints nothing
_BETWEEN_LINES_S = 0.5


@dataclass(frozen=True)
class TasksDone(events.Event):
    done: int
    total: int


class Progress:
    """Emits events, and keeps one line up to date on standard error."""

    def __init__(self, prints: bool) -> None:
        self.prints, self.start, self.job = prints, time.monotonic(), events.new_job()
        self.printed: float | None = None

    def __call__(self, done: int, total: int) -> None:
        events.emit(TasksDone(done, total, job=self.job))
        seconds = time.monotonic() - self.start
        due = self.printed is None or done == total or seconds - self.printed > _BETWEEN_LINES_S
        if self.prints and done and seconds >= QUIET_S and due:
            self.printed, filled = seconds, 20 * done // total
            left = (
                f"{seconds * (total - done) / done:,.0f} s left"
                if done < total
                else f"in {seconds:,.0f} s"
            )
            line = f"to_zarr [{'#' * filled:20}] {done:,} of {total:,} tasks, {left}"
            print(f"\r{line:72}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.printed is not None:
            print(file=sys.stderr)
