"""Paddle's profiler calls, on torch's profiler. The table lists torch's ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from unpadded.fluid.errors import unsupported_names

_running: list[torch.profiler.profile] = []


def start_profiler(state: str, tracer_option: str = "Default") -> None:
    if not _running:
        _running.append(torch.profiler.profile())
        _running[0].start()


def stop_profiler(sorted_key: str | None = None, profile_path: str | None = None) -> None:
    """Prints the table. No file is written."""
    if _running:
        profile = _running.pop()
        profile.stop()
        print(profile.key_averages().table("count" if sorted_key == "calls" else "cpu_time_total"))


def reset_profiler() -> None:
    if _running:
        _running.pop().stop()
        start_profiler("All")


@contextmanager
def profiler(
    state: str,
    sorted_key: str | None = None,
    profile_path: str | None = None,
    tracer_option: str = "Default",
) -> Iterator[None]:
    start_profiler(state)
    try:
        yield
    finally:
        stop_profiler(sorted_key)


__getattr__ = unsupported_names(__name__)
