"""What a program depends on in a call's arguments, which is never their lengths or their number."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from unpadded.backends.batch import Batch
from unpadded.compiler.record import PROBE_ROWS, Arguments, Sample, with_values
from unpadded.compiler.refusal import Circumstance, Refusal
from unpadded.ragged import Ragged, checked_offsets
from unpadded.steps.eager import first_rows
from unpadded.steps.flat_step import FlatStep, made_up_row
from unpadded.steps.padding import NeedsPadding, padded

outer_level = partial(Circumstance, "is given whole sequences, since an outer level is scanned")
ragged_state = partial(NeedsPadding, "has a Ragged in its state", "Use a dense state")
nested_static = partial(Refusal, "has a static input of several ragged levels", "Flatten it to one")


def signature_of(step: FlatStep, batch: Batch, leaves: Arguments[Any]) -> Hashable | Refusal:
    parts = [step.trees, batch.device, torch.is_grad_enabled(), torch.get_default_dtype()]
    for x in leaves.xs:
        if isinstance(x, Ragged):
            return outer_level()
        parts += type(x), x.shape[1:], x.dtype, x.requires_grad
    for state in leaves.states:
        if isinstance(state, Ragged) and not step.padding:
            return ragged_state()
        parts += type(state), state.shape[1:], state.dtype
    if leaves.statics:
        if any(isinstance(static, Ragged) and static.depth > 1 for static in leaves.statics):
            return nested_static()
        parts += step.padding, *_ragged_axes(leaves.statics)
        for static in tokens_of(leaves.statics):
            parts += type(static), static.shape[1:], static.dtype, static.requires_grad
    return tuple(parts)


def sample_of(step: FlatStep, batch: Batch, leaves: Arguments[Any]) -> Sample:
    """Some of the real rows, since made-up ones might be indices out of range."""
    xs, states, statics = first_rows(batch, leaves, PROBE_ROWS)
    if padding := step.padding:
        pairs = zip(states, padding.state_axes, strict=True)
        states = [padded(s, padding.capacity(at, s.shape[2:])) if at else s for s, at in pairs]
    parts = (xs, states, tokens_of(statics))
    tensors = Arguments(*([with_values(t if len(t) else made_up_row(t)) for t in p] for p in parts))
    rows = int(np.count_nonzero(batch.lengths))
    return Sample(tensors, step.names(), _ragged_axes(leaves.statics), rows, batch.device)


def tokens_of(statics: Sequence[Any]) -> list[Any]:
    return [static.values if isinstance(static, Ragged) else static for static in statics]


def _ragged_axes(statics: Sequence[Any]) -> list[int]:
    """0 for a dense static. Those of equal lengths share a number, as keys and values must."""
    numbers: dict[bytes, int] = {}
    return [
        numbers.setdefault(checked_offsets(static).tobytes(), len(numbers) + 1)
        if isinstance(static, Ragged)
        else 0
        for static in statics
    ]
