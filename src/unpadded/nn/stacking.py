"""Running steps as the layers and directions of a stack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded._torch import is_any_autocast_enabled, is_autocasting
from unpadded.ragged import Ragged
from unpadded.recurrence.scan import scan

# One direction of one layer: its step, its first state, and its static input.
Pass: TypeAlias = tuple[Callable[..., Any], Any, Tensor | None]


def run_stack(
    passes: Sequence[Pass], xs: Ragged, bidirectional: bool, dropout: float
) -> tuple[Tensor, list[Any]]:
    """The top layer's flat tokens, and the last state of each pass. The order is torch's."""
    if is_any_autocast_enabled() and is_autocasting(xs.device):
        # A state keeps its dtype from step to step, and rounding it would compound.
        with torch.autocast(xs.device.type, enabled=False):
            return run_stack(passes, xs, bidirectional, dropout)
    directions, finals = 1 + bidirectional, []
    tokens = xs.flat_values
    for first in range(0, len(passes), directions):
        if first:
            xs = xs.with_flat_values(F.dropout(tokens, dropout) if dropout else tokens)
        outputs = []
        for direction, (step, init, static) in enumerate(passes[first : first + directions]):
            ys, final = scan(step, xs, init, static=static, reverse=direction == 1)
            if not isinstance(ys, Ragged):
                raise TypeError(
                    f"A layer's cell must return one tensor as y, not {type(ys).__name__}. "
                    "For other outputs, call scan."
                )
            outputs.append(ys.flat_values)
            finals.append(final)
        tokens = torch.cat(outputs, dim=1) if bidirectional else outputs[0]
    return tokens, finals
