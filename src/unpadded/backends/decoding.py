"""What every way to decode is asked, what it answers, and what it refuses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpadded.backends.batch import IndexArray


class Strategy(NamedTuple):
    """How tokens are chosen. With no `beam`, each sequence has one hypothesis, and no score."""

    eos: int | None
    max_length: int
    beam: int | None = None
    length_penalty: float = 0.0
    temperature: float = 0.0
    top_k: int | None = None
    generator: torch.Generator | None = None

    def width(self, vocabulary: int) -> int:
        """The most hypotheses of a sequence that run at once: no more than there are outputs."""
        beam = self.beam or 1
        return int(min(beam, vocabulary ** min(self.max_length, beam.bit_length())))

    def temperature_in(self, dtype: torch.dtype) -> float:
        """The likeliest token's gap is 0, which no temperature may turn into -inf or NaN."""
        limits = torch.finfo(dtype)
        return min(max(self.temperature, limits.tiny), limits.max)


class Trail(NamedTuple):
    """An entry for each token that a search has chosen, in the order of its steps.

    A hypothesis is its last entry, so none is copied as it grows.
    """

    tokens: IndexArray
    owners: IndexArray  # the sequence
    parents: IndexArray  # the entry before it, or -1
    scores: NDArray[np.float64]  # of the hypothesis that ends here, or else -inf


def check_log_probs(log_probs: Tensor) -> None:
    if not (worst := log_probs.detach().max().item()) < math.inf:
        raise ValueError(
            f"The step returned {worst} as a log-probability. Each must be finite, or -inf "
            "for a token that cannot come next."
        )


def check_a_token_is_possible(log_probs: Tensor, owners: Sequence[int]) -> None:
    if len(stuck := (log_probs.amax(dim=1) == -math.inf).nonzero()):
        raise ValueError(
            f"The step gives every token of sequence {owners[int(stuck[0])]} a "
            "log-probability of -inf. Leave at least one possible, such as eos."
        )
