"""A ragged level whose lengths are not known, which is what a step sees while it is recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from torch import Tensor


class Steps(Protocol):
    """All that can be done along such a level. Tokens are flat, as in any `Ragged`."""

    lengths: Tensor  # of each sequence
    numbers: Tensor  # of each token, within its sequence
    has_gradients: bool  # whether "amax" and "amin" do, as "sum" always does

    def spread(self, per_row: Tensor) -> Tensor:
        """Each sequence's row, repeated for each of its tokens."""

    def pool(self, op: str, per_position: Tensor) -> Tensor:
        """The "sum", "amax" or "amin" of each sequence's tokens."""


class AnyLength:
    """Stands in for the offsets of a `Ragged`, and calls `refuse` if their values are wanted."""

    def __init__(self, steps: Steps, refuse: Callable[[], NoReturn]) -> None:
        self.steps, self.refuse = steps, refuse
        self.shape = (steps.lengths.shape[0] + 1,)
        self.needs_tokens = False  # whether an empty sequence would have been an error

    def diff(self) -> Tensor:
        return self.steps.lengths

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def __getitem__(self, index: Any) -> NoReturn:
        self.refuse()
