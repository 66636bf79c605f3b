"""Telling the state of a cell that has no `init_state`, by trying the cell out."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unpadded._tree import flatten
from unpadded.nn.own_state import copy_sharing_parameters

_ROWS = 7  # more than a state has tensors, or `h, c = state` might take a tensor's rows apart
_MOST_TENSORS = 4


@dataclass(frozen=True)
class StateForm:
    """Pickled layers name this class."""

    zeros: Any  # the state of one row
    dtype: torch.dtype  # that the cell was tried in
    returns_y: bool  # or else the state alone, whose first tensor is y
    takes_mask: bool
    output_size: int


class CompletedCell:
    """A cell with what its form says that it lacks."""

    def __init__(self, cell: nn.Module, form: StateForm) -> None:
        self.cell, self.form = cell, form

    def init_state(self, batch: int, dtype: torch.dtype) -> Any:
        rows, tree = flatten(self.form.zeros)
        dtypes = [dtype if row.dtype is self.form.dtype else row.dtype for row in rows]
        pairs = zip(rows, dtypes, strict=True)
        return tree.build([row.new_zeros(batch, *row.shape[1:], dtype=own) for row, own in pairs])

    def __call__(self, x: Tensor, state: Any, **mask: Tensor) -> tuple[Any, Any]:
        result = self.cell(x, state, **mask)
        return result if self.form.returns_y else (flatten(result)[0][0], result)

    forward = __call__


class _MaskedCell(CompletedCell):
    def forward(self, x: Tensor, state: Any, recurrent_mask: Tensor) -> Any:  # type: ignore[override]
        """A layer looks here for the parameter."""
        return self(x, state, recurrent_mask=recurrent_mask)


def completed(cell: nn.Module, form: StateForm) -> CompletedCell:
    return (_MaskedCell if form.takes_mask else CompletedCell)(cell, form)


def lacks_init_state(cell: object) -> bool:
    is_known = hasattr(cell, "init_state") or isinstance(cell, nn.RNNCellBase)
    return isinstance(cell, nn.Module) and not is_known


def infer_form(cell: nn.Module, input_size: int, hidden_size: int) -> StateForm:
    like = next((p for p in cell.parameters() if p.is_floating_point()), torch.empty(0))
    x = torch.linspace(0.1, 1, _ROWS * input_size).view(_ROWS, input_size).to(like)
    trial = copy_sharing_parameters(cell)
    with torch.no_grad():
        for zeros in _guesses(trial, x, hidden_size):
            with suppress(Exception):
                if form := _form_if_it_fits(trial, x, zeros):
                    return form
    raise TypeError(
        f"{type(cell).__name__} is not a cell whose state can be told: it makes no state of zeros "
        f"from None, and takes none of 1 to {_MOST_TENSORS} tensors of {hidden_size} features. "
        "Give it init_state(batch, dtype) and forward(x, state) -> (y, state)."
    )


def _guesses(cell: nn.Module, x: Tensor, hidden_size: int) -> Iterator[Any]:
    """Tuples come first, since a cell that reads `state[0]` may take a tensor without an error."""
    try:
        own = _run(cell, x, None)
    except Exception:
        for count in (*range(2, _MOST_TENSORS + 1), 1):
            yield tuple(x.new_zeros(_ROWS, hidden_size) for _ in range(count))
        yield x.new_zeros(_ROWS, hidden_size)
        return
    for state in (own, own[1]) if isinstance(own, (tuple, list)) and len(own) == 2 else (own,):
        with suppress(Exception):
            leaves, tree = flatten(state)
            zeros = [torch.zeros_like(leaf) for leaf in leaves]
            again = flatten(_run(cell, x, tree.build([leaf.clone() for leaf in zeros])))[0]
            if x.is_meta or all(map(torch.allclose, flatten(own)[0], again)):
                yield tree.build(zeros)


def _run(cell: nn.Module, x: Tensor, state: Any) -> Any:
    """With the same noise each time."""
    with torch.random.fork_rng([x.device] * x.is_cuda):
        return cell(x.clone(), state)


def _form_if_it_fits(cell: nn.Module, x: Tensor, zeros: Any) -> StateForm | None:
    leaves, tree = flatten(zeros)
    if not leaves or any(leaf.shape[:1] != (_ROWS,) for leaf in leaves):
        return None
    row = tree.build([torch.zeros_like(leaf[:1], device="cpu") for leaf in leaves])
    shapes, result = [leaf.shape for leaf in leaves], _run(cell, x, zeros)
    for returns_y in (False, True):
        with suppress(ValueError, TypeError):
            y, state = result if returns_y else (flatten(result)[0][0], result)
            if [leaf.shape for leaf in tree.leaves_of(state, "state")] == shapes:
                takes_mask = "recurrent_mask" in inspect.signature(cell.forward).parameters
                return StateForm(row, x.dtype, returns_y, takes_mask, y.shape[-1])
    return None
