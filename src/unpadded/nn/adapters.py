"""Making a step of any cell, torch's own included, with recurrent dropout and zoneout."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unpadded._torch import has_hooks
from unpadded._tracing import is_dynamo_compiling
from unpadded._tree import flatten
from unpadded.nn.steps import gru_update

Step = Callable[..., tuple[Any, Any]]


MaskedGRUCell = nn.GRUCell  # the name that earlier releases pickled it by


class _MaskingGRU(TorchFunctionMode):
    """Masks `h` in torch's GRU equations, but for the part that is carried forward.

    The cell is still called, so that its hooks, parametrizations and own code all take effect.
    """

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mask, self.has_masked = mask, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.gru_cell:
            return func(*args, **(kwargs or {}))
        self.has_masked = True
        return _gru_cell(self.mask, *args)


def make_cell(cell_type: Callable[[int, int], nn.Module], input_size: int, size: int) -> nn.Module:
    if isinstance(cell_type, nn.Module):
        raise TypeError(
            f"cell_type must be a class, but is an instance of {type(cell_type).__name__}. Each "
            "layer needs a cell of its own: pass the class, or a functools.partial of it."
        )
    cell = cell_type(input_size, size)
    is_cell = isinstance(cell, nn.Module) and hasattr(cell, "init_state")
    if not is_cell and not isinstance(cell, nn.RNNCellBase):
        raise TypeError(
            f"{type(cell).__name__} is not a cell. A cell is an nn.RNNCell, LSTMCell or GRUCell, "
            "or a module with init_state(batch, dtype) and forward(x, state) -> (y, state)."
        )
    return cell


def first_state(cell: Any, batch: int, dtype: torch.dtype, device: torch.device) -> Any:
    if _is_torch_cell(cell):
        zeros = torch.zeros(batch, cell.hidden_size, dtype=dtype, device=device)
        return (zeros, zeros) if isinstance(cell, nn.LSTMCell) else zeros
    leaves, tree = flatten(cell.init_state(batch, dtype))
    return tree.build([leaf.to(device) for leaf in leaves])


def recurrent_mask(state: Any, rate: float) -> Tensor:
    """A dropout mask for each sequence, in the shape of the state's first tensor."""
    leaves = flatten(state)[0]
    if not leaves or not leaves[0].is_floating_point():
        raise TypeError(
            "recurrent_dropout acts on the first tensor of the cell's state, which must be "
            "floating point. Put the hidden vector first."
        )
    return F.dropout(torch.ones_like(leaves[0]), rate)


def as_step(cell: nn.Module, is_masked: bool, zoneout: float, training: bool) -> Step:
    """A masked step takes the result of `recurrent_mask` as its static input."""
    step: Step = partial(_call_torch_cell, cell) if _is_torch_cell(cell) else cell
    takes_mask = _takes_mask.__wrapped__ if is_dynamo_compiling() else _takes_mask
    if is_masked and takes_mask(type(cell).forward):
        step = partial(_pass_mask, step)
    elif is_masked and is_dynamo_compiling() and type(cell) is nn.GRUCell and not has_hooks(cell):
        step = partial(_masked_gru, cell)  # since dynamo traces no mode within a step
    elif is_masked:
        step = partial(_mask_gru if isinstance(cell, nn.GRUCell) else _mask_state, step)
    return partial(_zone_out, step, zoneout, training) if zoneout else step


def _is_torch_cell(cell: nn.Module) -> bool:
    return isinstance(cell, nn.RNNCellBase) and not hasattr(type(cell), "init_state")


@lru_cache(maxsize=256)
def _takes_mask(forward: Callable[..., Any]) -> bool:
    return "recurrent_mask" in inspect.signature(forward).parameters


def _call_torch_cell(cell: nn.Module, x: Tensor, state: Any, **mask: Tensor) -> tuple[Any, Any]:
    state = cell(x, state, **mask)
    return state[0] if isinstance(state, tuple) else state, state


def _pass_mask(step: Step, x: Tensor, state: Any, mask: Tensor) -> tuple[Any, Any]:
    return step(x, state, recurrent_mask=mask)


def _mask_gru(step: Step, x: Tensor, state: Any, mask: Tensor) -> tuple[Any, Any]:
    with _MaskingGRU(mask) as mode:
        result = step(x, state)
    return result if mode.has_masked else _mask_state(step, x, state, mask)


def _masked_gru(cell: nn.GRUCell, x: Tensor, h: Tensor, mask: Tensor) -> tuple[Any, Any]:
    h = _gru_cell(mask, x, h, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return h, h


def _gru_cell(
    mask: Tensor, x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Tensor:
    return gru_update(F.linear(x, w_ih, b_ih), F.linear(h * mask, w_hh, b_hh), h)


def _mask_state(step: Step, x: Tensor, state: Any, mask: Tensor) -> tuple[Any, Any]:
    (first, *others), tree = flatten(state)
    return step(x, tree.build([first * mask, *others]))


def _zone_out(
    step: Step, rate: float, training: bool, x: Tensor, state: Any, *mask: Tensor
) -> tuple[Any, Any]:
    before, tree = flatten(state)
    # Clones, since a cell may work in place.
    y, state = step(x, tree.build([leaf.clone() for leaf in before]), *mask)
    after = tree.leaves_of(state, "state")
    # A unit keeps all of its state or none: an sLSTM's memory means nothing without its scale.
    keeps: dict[torch.Size, Tensor] = {}
    mixed = []
    for old, new in zip(before, after, strict=True):
        if not new.is_floating_point():
            mixed.append(new)
        elif training:
            if (features := new.shape[1:]) not in keeps:
                keeps[features] = torch.rand_like(new) < rate
            mixed.append(torch.where(keeps[features], old, new))
        else:
            mixed.append(rate * old + (1 - rate) * new)
    y = next((zoned for zoned, new in zip(mixed, after, strict=True) if new is y), y)
    return y, tree.build(mixed)
