"""`Stateful`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unpadded.nn.own_state import Place, discover, read, with_rows, write
from unpadded.steps.compiling import lock


class Stateful(nn.Module):
    """A cell made from a module that keeps its state in its own attributes or buffers.

    >>> class Total(nn.Module):
    ...     total = None
    ...
    ...     def forward(self, x):
    ...         self.total = x if self.total is None else self.total + x
    ...         return self.total
    >>> cell = Stateful(Total(), torch.zeros(1, 1))
    >>> ys, final = up.scan(cell, torch.ones(1, 3, 1), cell.init_state(1))
    >>> ys.flatten(), final
    (tensor([1., 2., 3.]), {'total': tensor([[3.]])})

    The state is a dict of the tensors that a call changes, by name, each with its rows first. The
    cell's attribute `module` is a copy that shares the parameters, so the module that was given is
    never changed, and is trained along with the cell. An attribute such as `batch_size` that holds
    the example's number of rows is given that of each step.

    Args:
        module: Called as `module(x)`, once for each step.
        x: An example of one step's input, `[batch, ...]`.

    Raises:
        ValueError: The module keeps no state, or one that grows or has no row for each sequence.
    """

    def __init__(self, module: nn.Module, x: Any) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, not {type(module).__name__}.")
        self.module, self.slots, self.batch_sizes, present = discover(module, x)
        self.training = module.training
        for at, rows in enumerate(present):  # as buffers, they follow `to`
            self.register_buffer(f"initial_{at}", rows, persistent=False)

    def init_state(self, batch: int, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The state that the module had, for each row, or zeros for one that it had yet to make."""
        state = {}
        for at, name in enumerate(self._names()):
            rows = self.get_buffer(f"initial_{at}")
            if len(rows) not in (1, batch):
                raise ValueError(
                    f"The module's {name} holds {len(rows)} different rows, and cannot start "
                    f"{batch} sequences. Reset the module before it is given to Stateful."
                )
            rows = rows.to(dtype) if dtype and rows.is_floating_point() else rows
            state[name] = rows.expand(batch, *rows.shape[1:]).clone()
        return state

    def forward(self, x: Any, state: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        if not isinstance(state, Mapping) or state.keys() != {*self._names()}:
            raise ValueError(f"state must be a dict with keys {self._names()}. Use init_state.")
        with _lent(self.module, [*self.batch_sizes, *(slot.place for slot in self.slots)]):
            for place in self.batch_sizes:
                write(self.module, place, next(iter(state.values())).shape[0])
            for slot in self.slots:
                write(self.module, slot.place, with_rows(slot, state))
            y = self.module(x)
            return y, {k: t for slot in self.slots for k, t in slot.rows_in(self.module).items()}

    def _names(self) -> list[str]:
        return [name for slot in self.slots for name in slot.axes]


@contextmanager
def _lent(module: nn.Module, places: list[Place]) -> Iterator[None]:
    """Puts back what the places held, so that a call leaves no trace. One thread at a time."""
    with lock:
        held = [read(module, place) for place in places]
        try:
            yield
        finally:
            for place, value in zip(places, held, strict=True):
                write(module, place, value)
