"""The one rule for autocast: it is off inside a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unpadded._torch import is_autocasting
from unpadded.backends.invariants import without_autocast
from unpadded.compiler.record import HALF, Arguments
from unpadded.steps.cache import guard_and_values
from unpadded.steps.flat_step import FlatStep


@contextmanager
def in_full_precision(step: FlatStep, leaves: Arguments[Any]) -> Iterator[Arguments[Any]]:
    """A state that is rounded to half precision at every step drifts.

    The arguments that autocast has made half are widened, unless the step's weights are half too.
    """
    device = leaves.xs[0].device
    if is_autocasting(device) and any(leaf.dtype in HALF for leaf in leaves.leaves):
        weights = {t.dtype for t in guard_and_values(step.function)[1] if t.is_floating_point()}
        if not weights or not weights <= HALF:
            parts = ([x.float() if x.dtype in HALF else x for x in part] for part in leaves)
            leaves = Arguments(*parts)
    with without_autocast(device):
        yield leaves
