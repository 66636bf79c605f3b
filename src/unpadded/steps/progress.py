"""A line on the terminal, for as long as a slow compile lasts."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TextIO

QUIET_SECONDS = 2.0
_TICK = 0.25
_LEAST_STAGE, _LONGEST_PAUSE = 0.1, 1.0  # in seconds


class ProgressLine:
    """A first call compiles in stages, with a little other work between them, so the clock runs on
    from one to the next. A rehearsal is too short to count as a stage. For one thread at a time."""

    def __init__(self) -> None:
        self._began, self._paused, self._is_showing = 0.0, -math.inf, False

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self._is_showing or not _is_terminal(sys.stderr):
            yield
            return
        start, done = monotonic(), threading.Event()
        if start - self._paused > _LONGEST_PAUSE:
            self._began = start
        writer = threading.Thread(target=self._write, args=(sys.stderr, done), daemon=True)
        try:
            self._is_showing = True
            writer.start()
            yield
        finally:
            self._is_showing = False
            done.set()
            if writer.is_alive():
                writer.join()
            if monotonic() - start >= _LEAST_STAGE:
                self._paused = monotonic()

    def _write(self, terminal: TextIO, done: threading.Event) -> None:
        line = ""
        with suppress(OSError, ValueError):  # the terminal has been closed
            while not done.wait(_TICK):
                if (seconds := monotonic() - self._began) >= QUIET_SECONDS:
                    line = f"unpadded: compiling a step, {seconds:.0f} s"
                    print(f"\r{line}", end="", file=terminal, flush=True)
            if line:
                print(f"\r{' ' * len(line)}\r", end="", file=terminal, flush=True)


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return bool(stream and stream.isatty())
    except (AttributeError, ValueError):  # a logger's stand-in, or a closed file
        return False
