"""Which node each tensor holds.

Nodes belong to storages, and a tensor is a window on its storage. So every view op works without
a lowering of its own, and a write through one view shows in all the others. The node of a complex
tensor is real, with the two parts of each number side by side, as they are in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import from_dlpack

from unpadded.compiler.ir import Layout, Node, Rate, build
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.refusal import Refusal

_MOST_COPIED = 2**14  # elements


class Storages:
    def __init__(self) -> None:
        self._contents: dict[UntypedStorage, Node] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._contents

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._contents)

    def read(
        self,
        value: Tensor | float,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Node:
        """A tensor or a number in row-major order, broadcast to `shape` and cast to `dtype`."""
        if dtype is None and isinstance(value, Tensor):
            dtype = value.dtype
        if dtype and dtype.is_complex:
            parts = [self._part(value, shape, dtype.to_real(), at) for at in (0, 1)]
            return build.concat(parts, parts[0].size)
        real = self._part(value, shape, dtype, 0)
        if dtype is torch.bool and isinstance(value, Tensor) and value.is_complex():
            return build.apply("maximum", real, self._part(value, shape, dtype, 1))
        return real

    def _part(self, value: Any, shape: Sequence[int] | None, dtype: Any, at: int) -> Node:
        """The real part, or with `at` 1 the imaginary one."""
        if isinstance(value, Tensor) and at and not value.is_complex():
            value, shape = 0, value.shape if shape is None else shape
        if not isinstance(value, Tensor):
            value = value.imag if at else value.real
            assert shape is not None and dtype is not None
            # As in torch, an integer that is too large for the dtype wraps around.
            widest = dtype if dtype.is_floating_point or dtype is torch.bool else torch.int64
            return build.cast(build.constant(value, torch.Size(shape).numel(), widest), dtype)
        contents = self._contents[storage_of(value)]
        if contents.dtype is not value.dtype.to_real():
            raise Refusal(f"reinterprets the bits of {contents.dtype} as {value.dtype}")
        node = build.view(contents, _layout(value, at))
        if value.is_neg() != bool(at and value.is_conj()):
            node = build.apply("neg", node)
        node = build.cast(node, dtype)
        if shape is None:
            return node
        own = (0 if n == 1 else s for n, s in zip(value.shape, row_major(value.shape), strict=True))
        return build.view(node, Layout.of(shape, [*[0] * len(shape), *own][value.dim() :]))

    def write(self, tensor: Tensor, node: Node) -> None:
        """Records that `tensor`, new or not, now holds `node`."""
        storage = storage_of(tensor)
        size = storage.nbytes() // node.dtype.itemsize
        old = self._contents.get(storage) or build.constant(0, size, node.dtype)
        if tensor.is_conj() or tensor.is_neg():
            node = _as_stored(tensor, node)
        if old.size < size:  # `out=` has resized it
            old = build.concat([old, build.constant(0, size - old.size, old.dtype)])
        self._contents[storage] = _overwrite(old, _layout(tensor), node) if node.size else old


def as_real(tensor: Tensor) -> Tensor:
    """The numbers that a tensor's node has."""
    if not tensor.is_complex():
        return tensor
    if tensor.is_conj():
        return torch.view_as_real(tensor.conj().conj_physical())
    return torch.view_as_real(tensor)


def is_inexact(tensor: Tensor) -> bool:
    """Whether it can have a gradient."""
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def literal_of(tensor: Tensor) -> Node:
    return build.literal(as_real(tensor))


def placeholder_for(tensor: Tensor, name: str, rate: Rate, axis: int = 0) -> Node:
    size = tensor.numel() * (1 + tensor.is_complex())
    return build.placeholder(name, size, tensor.dtype.to_real(), rate, axis)


def with_values(tensor: Tensor) -> Tensor:
    """Recording takes values, so a meta tensor is recorded as zeros on the CPU."""
    if not tensor.is_meta:
        return tensor
    return torch.zeros_like(tensor, device="cpu", requires_grad=tensor.requires_grad)


def stand_in_for(tensor: Tensor) -> Tensor:
    """A tensor with a storage of its own. It is attached, in case a cache keeps what it leads to.

    A large one shares the memory. A small one is a copy, since batch norm writes to its running
    statistics without saying so.
    """
    with torch.set_grad_enabled(not tensor.is_inference()):
        tensor = with_values(tensor)
        is_plain = tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_inference())
        is_plain &= not tensor.is_conj()
        if tensor.numel() <= _MOST_COPIED or not (is_plain and tensor.is_cpu):
            return tensor.clone()
        alias = tensor.view_as(tensor)
        alias.data = from_dlpack(tensor.detach())
        return alias


def storage_of(tensor: Tensor) -> UntypedStorage:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Refusal("uses a sparse or nested tensor", "Use dense tensors")
    if tensor.is_quantized or tensor.dtype is torch.complex32:
        raise Refusal(f"uses a tensor of dtype {tensor.dtype}", "Use float32 or complex64")
    return tensor.untyped_storage()


def _layout(tensor: Tensor, part: int | None = None) -> Layout:
    """For a complex tensor, that of one `part` or of both."""
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    if not tensor.is_complex():
        return Layout.of(shape, strides, offset)
    doubled = [2 * stride for stride in strides]
    return Layout.of([*shape, 2 if part is None else 1], [*doubled, 1], 2 * offset + (part or 0))


def _as_stored(tensor: Tensor, node: Node) -> Node:
    """torch negates or conjugates such a tensor only when it is read."""
    node = build.apply("neg", node) if tensor.is_neg() else node
    if not tensor.is_conj():
        return node
    real, imaginary = (build.view(node, Layout.of([tensor.numel()], [2], at)) for at in (0, 1))
    return build.concat([real, build.apply("neg", imaginary)], tensor.numel())


def _overwrite(old: Node, window: Layout, new: Node) -> Node:
    """`old` with `new` in `window`."""
    if window.is_whole(old.size):
        return new
    axes = sorted(zip(window.strides, window.shape, row_major(window.shape), strict=True))[::-1]
    strides, shape, steps = zip(*axes, strict=True) if axes else ((), (), ())
    lines = [old.size, *strides, 1]
    if all(stride and line % stride == 0 for line, stride in pairwise(lines)):
        starts = [window.offset % line // stride * stride for line, stride in pairwise(lines)]
        stops = [at + n * s for at, n, s in zip(starts, (*shape, 1), lines[1:], strict=True)]
        if all(stop <= line for stop, line in zip(stops, lines, strict=False)):
            # The window is a box in some shape of `old`, and grows to all of it axis by axis.
            new = build.view(new, Layout.of(shape, steps))
            for axis in reversed(range(len(starts))):
                origin, outer = sum(starts[:axis]), shape[:axis]
                before, after = (
                    build.view(old, Layout.of([*outer, width], [*strides[:axis], 1], origin + at))
                    for at, width in ((0, starts[axis]), (stops[axis], lines[axis] - stops[axis]))
                )
                new = build.concat([before, new, after], math.prod(outer))
            return new
    origins = torch.arange(old.size)
    origins.as_strided(*window).copy_(torch.arange(new.size).view(window.shape) + old.size)
    return build.gather(build.concat([old, new]), build.literal(origins), 1)
