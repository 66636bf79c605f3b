"""A layer's state in torch's form: each tensor is `[layers * directions, batch, ...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import is_autocasting
from unpadded._tree import flatten
from unpadded.errors import SequenceError

_INPUTS = {True: "batched 3-D", False: "unbatched 2-D"}


def checked_state(
    given: object, name: str, shape: Sequence[int], is_batched: bool, dtype: torch.dtype
) -> Tensor:
    """One tensor of a caller's state, with its batch axis. Callers match on torch's wording."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(given).__name__}.")
    expected = tuple(shape) if is_batched else (shape[0], *shape[2:])
    if given.shape != expected:
        advice = (
            "Its axes are [layers * directions, batch, ...], whatever batch_first is."
            if is_batched
            else "The input is unbatched, so the state has no batch axis either."
        )
        if given.dim() != len(expected):
            rule = f"hx should also be {len(expected)}-D but got {given.dim()}-D tensor"
            advice = f"For {_INPUTS[is_batched]} input, {rule}. {advice}"
        raise SequenceError(f"Expected {name} size {expected}, got {list(given.shape)}. {advice}")
    if given.dtype != dtype and not is_autocasting(given.device):
        raise SequenceError(f"{name} has dtype {given.dtype}, but must have {dtype}. Cast it.")
    return given if is_batched else given.unsqueeze(1)


def checked_pair(
    hx: Any, shapes: Sequence[Sequence[int]], is_batched: bool, dtype: torch.dtype
) -> list[Tensor]:
    """The `h` and `c` of an LSTM, as `checked_state` gives each."""
    # torch only indexes hx, so h and c stacked in one tensor work too.
    is_stacked = isinstance(hx, Tensor) and hx.dim() == 3 + is_batched
    if not (is_stacked or isinstance(hx, (tuple, list))) or len(hx) != 2:
        found = f"{len(hx)} values" if isinstance(hx, (tuple, list)) else type(hx).__name__
        raise TypeError(f"The state of an LSTM must be a pair (h, c), not {found}.")
    h, c = hx[0], hx[1]
    try:
        return [
            checked_state(h, "hidden[0]", shapes[0], is_batched, dtype),
            checked_state(c, "hidden[1]", shapes[1], is_batched, dtype),
        ]
    except SequenceError as error:
        if not isinstance(c, Tensor) or h.dim() == c.dim() == 2 + is_batched:
            raise
        raise SequenceError(
            f"For {_INPUTS[is_batched]} input, hx and cx should also be {2 + is_batched}-D but got "
            f"({h.dim()}-D, {c.dim()}-D) tensors. {error}"
        ) from None


def stack_rows(rows: Sequence[Tensor], is_batched: bool) -> Tensor:
    """One tensor of every cell's last state. It is never a view, which `detach_` would refuse."""
    return torch.stack(tuple(rows)) if is_batched else torch.cat(tuple(rows))


def are_alike(states: Sequence[Any]) -> bool:
    """Whether the cells' states can be stacked."""
    forms = [(tree, [leaf.shape[1:] for leaf in leaves]) for leaves, tree in map(flatten, states)]
    return all(form == forms[0] for form in forms)
