"""A state that moves through a row of twice its size, so that a shift need not copy it.

The row opens with the state's present offset. At the end of the row the state is copied back to
where it started, which costs a step no more than the slots that it shifts by.
"""

from __future__ import annotations

from unpadded.backends.cpu.codegen import Function, Value
from unpadded.backends.cpu.plan.memory import CACHE_LINE, Place


def state_in(row: Value, place: Place) -> Value:
    return row + row[0] if place.moves_by else row


def start_state(row: Value, place: Place, nbytes: int) -> None:
    if place.moves_by:
        row[0] = _home(place, nbytes)


def move_state(f: Function, row: Value, place: Place, nbytes: int) -> None:
    home = _home(place, nbytes)
    with f.when((row[0] - home if place.moves_by > 0 else -row[0] + home) >= nbytes):
        f.copy(row + home, row + row[0], nbytes)
        row[0] = home
    row[0] += place.moves_by


def _home(place: Place, nbytes: int) -> int:
    return CACHE_LINE if place.moves_by > 0 else place.pitch - nbytes
