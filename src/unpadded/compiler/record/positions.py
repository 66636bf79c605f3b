"""The positions of a ragged axis, as the operations that a recorded step has on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import Function
from unpadded.compiler.ir import Node, Rate, ancestors, build
from unpadded.compiler.ir.maps import identity
from unpadded.compiler.record.observer import Observer
from unpadded.compiler.record.recorder import Recorder


class Positions:
    """A value is laid out flat, with a row for each position of each sequence's ragged axis.

    A recording for one row has one position, and keeps these operations as nodes of their own so
    that it holds for any length. A recording of a batch sees only the torch ops.
    """

    has_gradients = False

    def __init__(self, observer: Observer, axis: int, lengths: Sequence[int], device: Any) -> None:
        self._observer, self._rows = observer, len(lengths)
        self.ragged_axis = axis
        self.lengths = torch.tensor(lengths, device=device)
        self.numbers = torch.tensor([at for n in lengths for at in range(n)], device=device)
        self.owners = torch.arange(self._rows, device=device).repeat_interleave(self.lengths)
        observer.declare(self.owners, build.literal(self.owners))

    def spread(self, per_row: Tensor) -> Tensor:
        spread: Tensor = _Linear.apply(per_row, self._spread, self._sum)
        return spread

    def pool(self, op: str, per_position: Tensor) -> Tensor:
        """Only a sum has a gradient."""
        if op != "sum":
            return self._pool(op, per_position.detach())
        pooled: Tensor = _Linear.apply(per_position, self._sum, self._spread)
        return pooled

    def pad(self, per_position: Tensor, capacity: int) -> Tensor:
        """`[rows, capacity, ...]`, with zeros after each row's positions."""
        padded: Tensor = _Linear.apply(per_position, partial(self._pad, capacity), self._unpad)
        return padded

    def unpad(self, padded: Tensor) -> Tensor:
        flat: Tensor = _Linear.apply(padded, self._unpad, partial(self._pad, padded.shape[1]))
        return flat

    def _pad(self, capacity: int, x: Tensor) -> Tensor:
        if x.dtype is torch.bool:
            return self._pad(capacity, x.byte()).bool()
        zeros = x.new_zeros(self._rows * capacity, *x.shape[1:])
        rows = zeros.index_add(0, self.owners * capacity + self.numbers, x)
        return self._noted(rows, rows, "sum").view(self._rows, capacity, *x.shape[1:]).clone()

    def _unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.owners * x.shape[1] + self.numbers)

    def _spread(self, x: Tensor) -> Tensor:
        return self._noted(x.expand(self._rows, *x.shape[1:]).index_select(0, self.owners), x, None)

    def _sum(self, x: Tensor) -> Tensor:
        return self._pool("sum", x)

    def _pool(self, op: str, x: Tensor) -> Tensor:
        if x.is_complex():
            return torch.view_as_complex(self._pool(op, torch.view_as_real(x.resolve_conj())))
        start = x.new_full((self._rows, *x.shape[1:]), identity(op, x.dtype))
        index = self.owners.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
        return self._noted(start.scatter_reduce(0, index, x, op), x, op)

    def _noted(self, result: Tensor, x: Tensor, op: str | None) -> Tensor:
        if isinstance(recorder := self._observer, Recorder) and self._rows == 1:
            with recorder.pausing():
                node = build.spread(recorder.storages.read(x), self.ragged_axis)
                recorder.storages.write(result, build.pool(op, node) if op else node)
        return result


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], transposed: Any
    ) -> Tensor:
        ctx.transposed = transposed
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grad), None, None


def pooled(gradient: Node) -> Node:
    """A weight's gradient, summed over the positions that the weight was used at.

    With one position, autograd sees no broadcast to undo, and adds such a share straight to the
    shares of the weight's other uses. The sum has to come before they meet.
    """
    done: dict[Node, Node] = {}  # the nodes where, or after which, such shares meet

    def pool(node: Node) -> Node:
        return done.get(node) or (build.pool("sum", node) if node.ragged_axis else node)

    for node in ancestors([gradient]):
        ragged_axes = {arg.ragged_axis for arg in node.args if arg.rate > Rate.WEIGHT}
        if node.ragged_axis and (len(ragged_axes) > 1 or any(arg in done for arg in node.args)):
            done[node] = build.with_args(node, [pool(arg) for arg in node.args])
    return pool(gradient)
