"""Timing side by side, and in fresh processes. Torch is not imported, since peers use this too."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")
Run = Callable[[], object]


class Effort(NamedTuple):
    batches: int = 3
    fewest_rounds: int = 3
    seconds: float = 0.7  # a race goes on for this long, however many rounds that takes
    first_seed: int = 0

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.batches)


QUICK = Effort(batches=1, fewest_rounds=1, seconds=0)


def race(runs: Mapping[str, Run], effort: Effort) -> dict[str, float]:
    """The median seconds of each run. They take turns, so that noise falls on all alike."""
    for run in runs.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    rounds, deadline = 0, perf_counter() + effort.seconds
    while rounds < effort.fewest_rounds or perf_counter() < deadline:
        for name, run in runs.items():
            start = perf_counter()
            run()
            times[name].append(perf_counter() - start)
        rounds += 1
    return {name: median(taken) for name, taken in times.items()}


def repeated(run: Run, times: int) -> Run:
    """For what is too quick to time by itself."""

    def runs() -> None:
        for _ in range(times):
            run()

    return runs


def in_fresh_process(function: Callable[..., Result], *args: Any, has_torch: bool = True) -> Result:
    """Calls `function` in a process that has run nothing else, and waits for that to end."""
    if has_torch and "forkserver" in multiprocessing.get_all_start_methods():
        # Importing torch anew for each would take longer than most of the measurements.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
    else:
        context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()
