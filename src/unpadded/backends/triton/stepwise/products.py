"""A contraction as calls of `torch.mm` and `torch.bmm`, on memory that is already there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unpadded.backends.triton.stepwise.plan import Array, StepPlan
from unpadded.compiler.ir import Node


class Window(NamedTuple):
    """A matrix or a batch of them, in an array. `shape` is what a single running row has."""

    array: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    row_axis: int | None  # the axis that grows with the rows, or `None` for a weight

    def __str__(self) -> str:
        extents = [str(extent) for extent in self.shape]
        if (axis := self.row_axis) is not None:
            extents[axis] = "rows" if self.shape[axis] == 1 else f"rows * {self.shape[axis]}"
        return f"[{', '.join(extents)}]"

    def on(self, tensors: Mapping[Array, Tensor], first_slot: int, rows: int) -> Tensor:
        tensor = tensors[self.array]
        shape = [n * rows if axis == self.row_axis else n for axis, n in enumerate(self.shape)]
        start = first_slot * self.array.node.size if self.array.is_by_slot else 0
        return tensor.as_strided(shape, self.strides, tensor.storage_offset() + start + self.offset)


class BlasProduct(NamedTuple):
    left: Window
    right: Window
    result: Window

    @property
    def name(self) -> str:
        return "mm" if len(self.result.shape) == 2 else "bmm"

    def __str__(self) -> str:
        return f"torch.{self.name}: {self.left} @ {self.right}"

    def run(self, tensors: Mapping[Array, Tensor], first_slot: int, rows: int) -> None:
        left, right, result = (window.on(tensors, first_slot, rows) for window in self)
        getattr(torch, self.name)(left, right, out=result)


def products_for(node: Node, plan: StepPlan) -> list[BlasProduct]:
    """One call, unless a weight has several groups and each row several lines in each group."""
    groups, m, k, n = node.contraction
    operands = plan.operands[node]
    left, right = (plan.homes[plan.memory_of(operand, node)] for operand in operands)
    result = plan.homes[node]

    def batch(array: Array, count: int, height: int, width: int, stride: int, at: int) -> Window:
        return Window(array, (count, height, width), (stride, width, 1), at * height * width, 0)

    sides = ((left, m, k), (right, k, n), (result, m, n))
    if operands[1].varies:
        return [BlasProduct(*(batch(array, groups, h, w, h * w, 0) for array, h, w in sides))]
    if 1 < groups < m:  # the batch is the rows, which all read the same matrix of the weight
        return [
            BlasProduct(*(batch(a, 1, h, w, a.node.size * (a != right), at) for a, h, w in sides))
            for at in range(groups)
        ]

    group_stride, offset = m * k, 0
    if plan.memory_of(operands[0], node) is not operands[0]:
        layout = operands[0].layout
        group_stride, offset = (layout.strides_over((groups, k)) or ())[0], layout.offset
    if groups == 1:
        return [
            BlasProduct(
                Window(left, (m, k), (left.node.size // m, 1), offset, 0),
                Window(right, (k, n), (n, 1), 0, None),
                Window(result, (m, n), (n, 1), 0, 0),
            )
        ]
    return [
        BlasProduct(
            Window(left, (groups, 1, k), (group_stride, left.node.size, 1), offset + line * k, 1),
            Window(right, (groups, k, n), (k * n, n, 1), 0, None),
            Window(result, (groups, 1, n), (m * n, node.size, 1), line * n, 1),
        )
        for line in range(m)
    ]
