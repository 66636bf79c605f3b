"""`Recurrent`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unpadded._torch import is_autocasting
from unpadded._tracing import whole
from unpadded._tree import flatten
from unpadded.errors import SequenceError
from unpadded.nn.adapters import as_step, first_state, make_cell, recurrent_mask
from unpadded.nn.inputs import Input, check_width, read_input, stored_tensor
from unpadded.nn.stacking import run_stack
from unpadded.nn.state_forms import StateForm, completed, infer_form, lacks_init_state
from unpadded.nn.states import are_alike, checked_state, stack_rows
from unpadded.nn.streaming import Stack
from unpadded.ragged.container import sequences_in
from unpadded.ragged.offsets import Integers


class Recurrent(Stack):
    """A stacked, optionally bidirectional layer of any cell, called as `unpadded.nn.LSTM` is.

    >>> layer = Recurrent(nn.LSTMCell, 8, 16, num_layers=2, bidirectional=True)
    >>> output, (h, c) = layer(Ragged.from_lengths(torch.randn(5, 8), [3, 0, 2]))
    >>> output.shape, h.shape
    ((3, None, 32), torch.Size([4, 3, 16]))

    The state has the structure of the cell's, and each tensor is `[layers * directions, batch,
    ...]`. If the layers' states differ in shape, it is a list of the states of `cells`.

    Args:
        cell_type: Called as `cell_type(input_size, hidden_size)` for each layer and direction. A
            cell is a module with `forward(x, state) -> (y, state)` and `init_state(batch, dtype)`,
            or one of torch's. `y` has `hidden_size` features, or the cell's `output_size`. A cell
            without `init_state` starts from zeros, and may return its state alone, as torch's do.
            It must take `None` for a state, or one to four tensors of `hidden_size` features.
        dropout: Drops outputs of every layer but the last.
        recurrent_dropout: Drops units of the state's first tensor as the cell reads it, the same
            ones at every step of a sequence. A cell whose `forward` has a parameter named
            `recurrent_mask` is given the mask to apply itself.
        zoneout: The chance that a unit keeps its state through a step. In evaluation, the old and
            the new state are mixed in that proportion.
        batch_first: Whether dense input is `[batch, steps, ...]` rather than `[steps, batch, ...]`.
    """

    _forms: dict[int, StateForm] | None = None  # of the cells that have no `init_state`

    def __init__(
        self,
        cell_type: Callable[[int, int], nn.Module],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, not {num_layers}.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bidirectional, self.batch_first = bool(bidirectional), batch_first
        self.dropout = _probability(dropout, "dropout")
        self.recurrent_dropout = _probability(recurrent_dropout, "recurrent_dropout")
        self.zoneout = _probability(zoneout, "zoneout")
        if dropout and num_layers == 1:
            warnings.warn(
                f"dropout={dropout} acts between layers, so it does nothing with num_layers=1. "
                "Use recurrent_dropout, or an nn.Dropout after the layer.",
                stacklevel=2,
            )
        self.cells = nn.ModuleList()
        width = input_size
        for _ in range(num_layers):
            width = sum(self._add_cell(cell_type, width) for _ in range(1 + self.bidirectional))
        self.output_size = width

    def _add_cell(self, cell_type: Callable[[int, int], nn.Module], width: int) -> int:
        """Returns the width of its output."""
        size, is_instance = self.hidden_size, isinstance(cell_type, nn.Module)
        cell: Any = None if is_instance else cell_type(width, size)
        if lacks_init_state(cell):
            form = infer_form(cell, width, size)
            self._forms, size = {**(self._forms or {}), len(self.cells): form}, form.output_size
        else:
            cell = make_cell(cell_type if is_instance else lambda *_: cell, width, size)
        self.cells.append(cell)
        return getattr(cell, "output_size", size)

    def _cells(self) -> Iterable[Any]:
        """Each has `init_state`, or is one of torch's."""
        if not (forms := self._forms):
            return self.cells
        return [completed(c, forms[at]) if at in forms else c for at, c in enumerate(self.cells)]

    def forward(
        self, input: Input, hx: Any = None, *, lengths: Integers | None = None
    ) -> tuple[Input, Any]:
        return self._forward(input, hx, lengths)

    @whole
    def _forward(self, input: Input, hx: Any, lengths: Integers | None) -> tuple[Input, Any]:
        dtype = self._state_dtype(stored_tensor(input))
        xs, restore, is_batched = read_input(input, lengths, self.batch_first)
        tokens = xs.flat_values
        if tokens.is_floating_point():
            xs = xs if tokens.dtype == dtype else xs.to(dtype)
            if tokens.dim() == 2:  # only the cell knows what to expect of other tokens
                check_width(tokens, self.input_size)

        cells = self._cells()
        inits = [first_state(cell, sequences_in(xs), dtype, tokens.device) for cell in cells]
        is_stacked = are_alike(inits)
        if hx is not None:
            inits = _unstack(hx, inits, is_batched) if is_stacked else _read_list(hx, inits)
        rate = self.recurrent_dropout if self.training else 0.0
        passes = [
            (
                as_step(cell, rate > 0, self.zoneout, self.training),
                init,
                recurrent_mask(init, rate) if rate else None,
            )
            for cell, init in zip(cells, inits, strict=True)
        ]
        ys, finals = run_stack(passes, xs, self.bidirectional, self.dropout * self.training)
        return restore(ys), _stack(finals, is_batched) if is_stacked else finals

    def _steps(self) -> Sequence[Callable[..., Any]]:
        if self.training and self.recurrent_dropout:
            raise ValueError(
                "recurrent_dropout keeps one mask for a whole sequence, which a step cannot do. "
                "Call eval() on the layer first."
            )
        return [as_step(cell, False, self.zoneout, self.training) for cell in self._cells()]

    def _first_states(self, batch: int, dtype: torch.dtype | None) -> list[Any]:
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        return [
            first_state(cell, batch, dtype or like.dtype, like.device) for cell in self._cells()
        ]

    def extra_repr(self) -> str:
        options = ("bidirectional", "dropout", "recurrent_dropout", "zoneout", "batch_first")
        chosen = [f"{name}={getattr(self, name)}" for name in options if getattr(self, name)]
        return ", ".join([f"{self.input_size}, {self.hidden_size}, {self.num_layers}", *chosen])

    def _state_dtype(self, tokens: Tensor) -> torch.dtype:
        if tokens.is_floating_point() and not is_autocasting(tokens.device):
            return tokens.dtype
        dtypes = (weight.dtype for weight in self.parameters() if weight.is_floating_point())
        return next(dtypes, torch.get_default_dtype())


def _probability(value: float, name: str) -> float:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1, not {value!r}.")
    return float(value)


def _stack(states: Sequence[Any], is_batched: bool) -> Any:
    tree = flatten(states[0])[1]
    columns = zip(*(tree.leaves_of(state, "state") for state in states), strict=True)
    return tree.build([stack_rows(column, is_batched) for column in columns])


def _unstack(hx: Any, defaults: Sequence[Any], is_batched: bool) -> list[Any]:
    models, tree = flatten(defaults[0])
    stacks = [
        checked_state(given, name, (len(defaults), *model.shape), is_batched, model.dtype).to(model)
        for given, name, model in zip(
            tree.leaves_of(hx, "hx"), tree.names("hx"), models, strict=True
        )
    ]
    return [tree.build([stack[at] for stack in stacks]) for at in range(len(defaults))]


def _read_list(hx: Any, defaults: list[Any]) -> list[Any]:
    models, tree = flatten(defaults)
    leaves = tree.leaves_of(hx, "hx")
    for given, name, model in zip(leaves, tree.names("hx"), models, strict=True):
        if not isinstance(given, Tensor) or given.shape != model.shape:
            found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
            raise SequenceError(f"Expected {name} size {tuple(model.shape)}, got {found}.")
    return list(tree.build(leaves))
