"""Ops that move elements: padding, rolling, indexing by tensors, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, where

from unpadded.compiler.lower.tables import decompose_all, decomposes
from unpadded.compiler.refusal import Refusal

Indices = Sequence[Tensor | None]
aten = torch.ops.aten


def shape_from_values() -> Refusal:
    return Refusal("makes a tensor whose shape depends on values", "Use torch.where")


def _paste(base: Tensor, window: Callable[..., Tensor], source: Tensor, *where: Any) -> Tensor:
    base = base.clone(memory_format=torch.contiguous_format)
    window(base, *where).copy_(source)
    return base


def _gradient_of(window: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad, shape, *where: _paste(grad.new_zeros(shape), window, grad, *where)


def _scatter_into(window: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda base, source, *where: _paste(base, window, source, *where)


def _triangle(keep: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def triangle(x: Tensor, diagonal: int = 0) -> Tensor:
        mask = keep(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
        return where(mask, x, torch.zeros_like(x))

    return triangle


decompose_all(
    {
        "slice_backward": _gradient_of(aten.slice.Tensor),
        "select_backward": _gradient_of(torch.select),
        "diagonal_backward": _gradient_of(torch.diagonal),
        "slice_scatter": _scatter_into(aten.slice.Tensor),
        "select_scatter": _scatter_into(torch.select),
        "diagonal_scatter": _scatter_into(torch.diagonal),
        "tril": _triangle(torch.tril),
        "triu": _triangle(torch.triu),
        "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
        "embedding": lambda table, index, *_: table.index_select(0, index.flatten()),
        "scatter_add": lambda x, dim, index, source: x.scatter_reduce(dim, index, source, "sum"),
        "take": lambda x, index: x.flatten()[index],
    }
)


def _copies_elements(name: str) -> None:
    """Lowers an op that only copies elements, by running it on their positions."""

    def origins(x: Tensor, *options: Any) -> Tensor:
        positions = torch.arange(x.numel(), dtype=torch.float64, device=x.device).view(x.shape)
        copied: Tensor = getattr(aten, name)(positions, *options)
        return copied.long().flatten()

    def backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
        return x.new_zeros(x.numel()).index_add(0, origins(x, *options), grad.flatten())

    decomposes(name)(lambda x, *options: x.flatten().index_select(0, origins(x, *options)))
    decomposes(f"{name}_backward")(backward)


for _axes in (1, 2, 3):
    _copies_elements(f"reflection_pad{_axes}d")
    _copies_elements(f"replication_pad{_axes}d")


@decomposes("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [1] * (len(repeats) - x.dim()) + list(x.shape)
    spaced = x.reshape([size for extent in shape for size in (1, extent)])
    return spaced.expand([size for pair in zip(repeats, shape, strict=True) for size in pair])


@decomposes("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    x = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = torch.cat(x.tensor_split([-shift % max(x.shape[dim], 1)], dim)[::-1], dim)
    return x


@decomposes("constant_pad_nd")
def _pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim, extent = x.dim() - 1 - back, x.shape[-1 - back]
        left, right = (
            x.new_full([*x.shape[:dim], max(amount, 0), *x.shape[dim + 1 :]], value)
            for amount in (before, after)
        )
        x = torch.cat([left, x, right], dim).narrow(dim, max(-before, 0), before + extent + after)
    return x


@decomposes("unfold_backward")
def _unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    dim %= len(shape)
    index = torch.arange(shape[dim], device=grad.device).unfold(0, size, step).flatten()
    windows = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return grad.new_zeros(shape).index_add(dim, index, windows)


def _checked(index: Tensor, bound: int) -> Tensor:
    return (
        torch.arange(bound, device=index.device).index_select(0, index.flatten()).view(index.shape)
    )


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """`F.one_hot`, which checks its range by reading values."""
    if num_classes < 0:
        num_classes = int(tensor.max()) + 1
    classes = torch.arange(num_classes, device=tensor.device)
    return (_checked(tensor, num_classes)[..., None] == classes).long()


@decomposes("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    if scale_by_frequency:
        raise Refusal("mixes rows, with an embedding that scales gradients by frequency")
    index, grad = index.flatten(), grad.reshape(-1, grad.shape[-1])
    if padding >= 0:
        grad = grad.masked_fill(index[:, None] == padding, 0)
    return grad.new_zeros(rows, grad.shape[1]).index_add(0, index, grad)


@decomposes("scatter")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Any:
    if isinstance(source, Tensor) and not reduce:
        return NotImplemented
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    if reduce:
        return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")
    return x.scatter(dim, index, source)


@decomposes("scatter_reduce")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, op: str, include_self: bool = True
) -> Any:
    if include_self and op != "mean":
        return NotImplemented
    start = x if include_self else x.scatter(dim, index, source if op[0] == "a" else op == "prod")
    if op != "mean":
        return start.scatter_reduce(dim, index, source, op)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    mode = None if x.is_floating_point() else "floor"
    return start.scatter_add(dim, index, source).div(counts.clamp_min(1), rounding_mode=mode)


@decomposes("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else x.index_add(dim, index, source * alpha)


class _Selection:
    """`x[indices]`, as rows of `x` with its indexed axes moved to the front and flattened."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.axes, self.front = list(given), list(range(len(given)))
        self.moved = x.movedim(self.axes, self.front)
        self.rows = self.moved.flatten(0, len(given) - 1)
        flat: Any = None
        for axis, index in given.items():
            n = x.shape[axis]
            index = where((index < 0) & (index >= -n), index + n, index).long()
            index = _checked(index, n) if len(given) > 1 else index
            flat = index if flat is None else flat * n + index
        self.index, rest = flat.flatten().to(x.device), self.rows.shape[1:]
        # Indexed axes that are neighbours stay where they were. Others go first.
        self.position = self.axes[0] if self.axes[-1] - self.axes[0] < len(given) else 0
        self.shape = (*rest[: self.position], *flat.shape, *rest[self.position :])
        self.flat_shape = (*rest[: self.position], flat.numel(), *rest[self.position :])


def _without_masks(indices: Indices) -> list[Tensor | None]:
    """Replaces each mask by its coordinates, which is refused unless the mask is a constant."""
    expanded: list[Tensor | None] = []
    for index in indices:
        expanded += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return expanded


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


@decomposes("index", "_unsafe_index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    selection = _Selection(x, _without_masks(indices))
    return selection.rows.index_select(0, selection.index).movedim(0, selection.position)


@decomposes("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(x: Tensor, indices: Indices, values: Tensor, add: bool = False, *_: bool) -> Tensor:
    *skipped, mask = indices
    if mask is not None and _is_mask(mask) and skipped == [None] * len(skipped):
        trailing = x.dim() - len(skipped) - mask.dim()
        if values.numel() == 1 or (not skipped and values.dim() <= trailing):
            values = values.reshape(values.shape[values.dim() - trailing :] if trailing else ())
            return where(mask.bool()[(..., *[None] * trailing)], x + values if add else values, x)
    selection = _Selection(x, _without_masks(indices))
    rows, index = selection.rows, selection.index
    values = values.reshape(values.shape[max(values.dim() - len(selection.shape), 0) :])
    values = values.expand(selection.shape).reshape(selection.flat_shape)
    values = values.movedim(selection.position, 0)
    rows = rows.index_add(0, index, values) if add else rows.index_copy(0, index, values)
    return rows.reshape(selection.moved.shape).movedim(selection.front, selection.axes)
