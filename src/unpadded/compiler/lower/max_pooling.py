"""Max pooling and its gradient, which older releases of torch do not decompose."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded.compiler.lower.products import Sizes, per_axis
from unpadded.compiler.lower.tables import decomposes


def _max_pool(
    op: Any,
    axes: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    space, options = x.shape[-axes:], (kernel, stride or kernel, padding, dilation)
    pooled = op(x.new_zeros(1, 1, *space), *options, ceil_mode)[0].shape[2:]
    arange = partial(torch.arange, device=x.device)
    places = x.new_zeros(1, 1, dtype=torch.int64)  # in the flattened space: [windows, taps]
    settings = (per_axis(option, axes) for option in options)
    for n, windows, k, s, p, d in zip(space, pooled, *settings, strict=True):
        taps = arange(windows)[:, None] * s - p + arange(k) * d
        is_inside = (taps >= 0) & (taps < n)
        if not is_inside.any(1).all():
            return NotImplemented
        # A tap in the padding repeats the first real one, which wins a tie anyway.
        taps = taps.where(is_inside, taps.where(is_inside, n).amin(1, keepdim=True))
        places = (places[:, None, :, None] * n + taps[:, None]).flatten(2).flatten(0, 1)
    picked = x.flatten(-axes).index_select(-1, places.flatten()).unflatten(-1, places.shape)
    largest, tap = picked.max(-1, keepdim=True)
    return largest, places.expand_as(picked).gather(-1, tap)


def _max_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    indices = options[-1].flatten(-axes)
    return torch.zeros_like(x).flatten(-axes).scatter_add(-1, indices, grad.flatten(-axes))


for _axes in (2, 3):
    _name = f"max_pool{_axes}d_with_indices"
    decomposes(_name)(partial(_max_pool, getattr(torch.ops.aten, _name).default, _axes))
    decomposes(f"{_name}_backward")(partial(_max_pool_backward, _axes))
