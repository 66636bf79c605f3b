"""Real tensors to record a step with, in place of a graph's, which have no values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unpadded.compiler.record import Arguments, is_inexact
from unpadded.ragged import Ragged
from unpadded.steps.signature import tokens_of

_PERIOD = 4099  # after which the floats repeat
_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def made_up(value: Any) -> Any:
    """A symbolic number is fixed at its present value, and the graph is guarded on that."""
    if not isinstance(value, Tensor):
        return _NUMBERS[type(value)](value) if type(value) in _NUMBERS else value
    tensor = _filled(value, value.shape, 0).requires_grad_(value.requires_grad)
    return nn.Parameter(tensor, value.requires_grad) if isinstance(value, nn.Parameter) else tensor


def made_up_rows(leaves: Arguments[Any], axes: Sequence[int], integer: int) -> Arguments[Any]:
    """One row of each argument. `axes` has the ragged axis of each static, or 0."""

    def row(tokens: Tensor, count: int = 1) -> Tensor:
        # An exported graph may be given arguments that ask for gradients, if its examples did not.
        may_ask = torch.compiler.is_exporting() and is_inexact(tokens)
        tensor = _filled(tokens, (count, *tokens.shape[1:]), integer)
        return tensor.requires_grad_(tokens.requires_grad or may_ask)

    # Statics share a ragged axis if their lengths are equal.
    statics = [
        Ragged.from_lengths(row(tokens, axis), [axis]) if axis else row(tokens)
        for tokens, axis in zip(tokens_of(leaves.statics), axes, strict=True)
    ]
    return Arguments([*map(row, leaves.xs)], [*map(row, leaves.states)], statics)


def _filled(like: Tensor, sizes: Sequence[Any], integer: int) -> Tensor:
    """Floats are small and positive, as a variance has to be."""
    shape = [int(size) for size in sizes]
    if not is_inexact(like):
        return torch.full(shape, integer, dtype=like.dtype, device=like.device)
    numbers = np.random.default_rng(shape).uniform(0.1, 1, _PERIOD).astype(np.float32)
    fan_in = max(1, math.prod(shape[1:]))
    return torch.from_numpy(np.resize(numbers / fan_in, shape)).to(like.device, like.dtype)
