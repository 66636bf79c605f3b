"""A whole stack of layers as one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unpadded._tree import flatten
from unpadded.nn.states import are_alike


class Stack(nn.Module):
    """A base of every layer."""

    dropout: float
    bidirectional: bool

    def as_step(self) -> StackStep:
        """The whole stack as one step, for `compile` and `scan`, with `init_state(batch)`.

        >>> step = up.nn.LSTM(8, 16, num_layers=2).as_step()
        >>> y, (h, c) = step(torch.randn(3, 8), step.init_state(3))
        >>> y.shape, h.shape
        (torch.Size([3, 16]), torch.Size([3, 2, 16]))

        The state is the layer's with its first two axes swapped: `[batch, layers, ...]`. The step
        shares the layer's parameters and follows its `training`. Of its hooks, it runs only those
        that prune or normalise a weight. A bidirectional layer raises `ValueError`.
        """
        return StackStep(self)

    def _steps(self) -> Sequence[Callable[..., Any]]:
        raise NotImplementedError

    def _first_states(self, batch: int, dtype: torch.dtype | None) -> list[Any]:
        raise NotImplementedError


class StackStep(nn.Module):
    """What a layer's `as_step` returns. It holds the layer, and so shares its parameters."""

    def __init__(self, layer: Stack) -> None:
        super().__init__()
        if layer.bidirectional:
            raise ValueError(
                f"A bidirectional {type(layer).__name__} needs the end of a sequence for its first "
                "output, so it cannot be a step. Use a layer of one direction."
            )
        self.layer, self.training = layer, layer.training
        self.is_stacked = are_alike(layer._first_states(1, None))

    def init_state(self, batch: int, dtype: torch.dtype | None = None) -> Any:
        return self._joined(self.layer._first_states(batch, dtype))

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        layer, steps = self.layer, self.layer._steps()
        finals: list[Any] = []
        for step, own in zip(steps, self._split(state, len(steps)), strict=True):
            if finals and layer.training and layer.dropout:
                x = F.dropout(x, layer.dropout)
            x, own = step(x, own)
            finals.append(own)
        return x, self._joined(finals)

    def _split(self, state: Any, layers: int) -> Sequence[Any]:
        if not self.is_stacked:
            return list(state)
        leaves, tree = flatten(state)
        for name, leaf in zip(tree.names("state"), leaves, strict=True):
            if leaf.shape[1:2] != (layers,):
                raise ValueError(
                    f"{name} has shape {list(leaf.shape)}, but must be [batch, {layers}, ...], "
                    "with the layers second. Use init_state, or transpose the layer's own state."
                )
        return [tree.build([leaf[:, at] for leaf in leaves]) for at in range(layers)]

    def _joined(self, states: list[Any]) -> Any:
        if not self.is_stacked:
            return states
        tree = flatten(states[0])[1]
        columns = zip(*(tree.leaves_of(state, "state") for state in states), strict=True)
        return tree.build([torch.stack(column, dim=1) for column in columns])
