"""Matrix products and convolutions, as `mm` and `bmm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.compiler.lower.tables import decompose_all, decomposes

Sizes = Sequence[int]


def _scaled_sum(base: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return product * alpha if beta == 0 else product * alpha + base * beta


decompose_all(
    {
        "mv": lambda matrix, vector: matrix.mm(vector[:, None]),
        "dot": lambda a, b: (a * b).sum(),
        "vdot": torch.dot,
        "addmm": lambda base, a, b, **scales: _scaled_sum(base, a.mm(b), **scales),
        "addmv": lambda base, a, b, **scales: _scaled_sum(base, a.mv(b), **scales),
        "addr": lambda base, a, b, **scales: _scaled_sum(base, a[:, None] * b, **scales),
        "baddbmm": lambda base, a, b, **scales: _scaled_sum(base, a.bmm(b), **scales),
        "addbmm": lambda base, a, b, **scales: _scaled_sum(base, a.bmm(b).sum(0), **scales),
    }
)


@decomposes("_cdist_forward", widen=True)
def _distances(a: Tensor, b: Tensor, order: float, _: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


@decomposes("_cdist_backward", widen=True)
def _distances_backward(grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Any:
    if order not in (1, 2):
        return NotImplemented
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if order == 1:
        return (differences.sign() * grad[..., None]).sum(-2)
    return (differences * torch.where(distances == 0, 0, grad / distances)[..., None]).sum(-2)


@decomposes("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """What `F.bilinear` and its gradients become. Each operand lacks the axes listed for it."""
    letters = "ijklmnop"[: a.dim() + len(axes[0])]
    *operands, result = (
        "".join(letter for at, letter in enumerate(letters) if at not in absent)
        for absent in axes[:4]
    )
    return torch.einsum(f"{','.join(operands)}->{result}", a, b, c)


def per_axis(option: Sizes, axes: int) -> list[int]:
    """A stride, a padding or the like, of which one number stands for every axis."""
    return list(option) * (axes // len(option))


class _Windows:
    """The windows of a convolution over `[rows, channels, *space]`, as matrices.

    The channels go last, so that a window is copied, and added back, in whole vectors.
    """

    def __init__(self, shape: Sizes, weight: Tensor, options: Sequence[Any]) -> None:
        axes = len(shape) - 2
        self.stride, self.padding, self.dilation = (per_axis(o, axes) for o in options[:3])
        self.shape, self.kernel, self.groups = shape, weight.shape[2:], options[5]
        self.matrices = weight.movedim(1, -1).reshape(self.groups, len(weight) // self.groups, -1)

    def _unfold(self, padded: Tensor) -> Tensor:
        for axis, (k, s, d) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            padded = padded.unfold(1 + axis, (k - 1) * d + 1, s)[..., ::d]
        return padded.movedim(1 + len(self.kernel), -1)  # [rows, *positions, *kernel, channels]

    def _pad(self, x: Tensor, sign: int) -> Tensor:
        return F.pad(x, [0, 0, *(sign * p for p in reversed(self.padding) for _ in range(2))])

    def gather(self, x: Tensor) -> Tensor:
        """`[groups, rows * positions, kernel * channels]`."""
        windows = self._unfold(self._pad(x.movedim(1, -1), 1))
        windows = torch.unflatten(windows, -1, (self.groups, -1)).movedim(-2, 0)
        return windows.reshape(self.groups, -1, self.matrices.shape[2])

    def scatter(self, windows: Tensor) -> Tensor:
        """The transpose of `gather`: adds each window to the place that it was taken from."""
        space = [n + 2 * p for n, p in zip(self.shape[2:], self.padding, strict=True)]
        places = torch.arange(math.prod(space), device=windows.device)
        index, (rows, channels) = self._unfold(places.view(1, *space, 1)).flatten(), self.shape[:2]
        windows = windows.reshape(self.groups, rows, len(index), -1).movedim(0, 2).flatten(2)
        padded = windows.new_zeros(rows, len(places), channels).index_add(1, index, windows)
        return self._pad(padded.unflatten(1, space), -1).movedim(-1, 1)

    def convolve(self, x: Tensor) -> Tensor:
        """`[rows, channels, positions]`."""
        y = self.gather(x).bmm(self.matrices.mT)
        return torch.unflatten(y, 1, (self.shape[0], -1)).permute(1, 0, 3, 2).flatten(1, 2)

    def convolve_transposed(self, y: Tensor) -> Tensor:
        return self.scatter(self.by_position(y).bmm(self.matrices))

    def by_position(self, y: Tensor) -> Tensor:
        """An output of the convolution as `[groups, rows * positions, channels]`."""
        return torch.unflatten(y.flatten(2), 1, (self.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)


def _transposed_shape(x: Tensor, weight: Tensor, options: Sequence[Any]) -> list[int] | None:
    """The output of a transposed convolution, unless its padding makes room for more windows."""
    axes = x.dim() - 2
    settings = (per_axis(options[at], axes) for at in (0, 1, 2, 4))
    shape = [len(x), weight.shape[1] * options[5]]
    for n, k, stride, padding, dilation, extra in zip(
        x.shape[2:], weight.shape[2:], *settings, strict=True
    ):
        if extra >= stride:
            return None
        shape.append((n - 1) * stride - 2 * padding + dilation * (k - 1) + extra + 1)
    return shape


@decomposes("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """`options` are stride, padding, dilation, whether transposed, output padding and groups."""
    if not options[3]:
        y = _Windows(x.shape, weight, options).convolve(x)
    elif shape := _transposed_shape(x, weight, options):
        y = _Windows(shape, weight, options).convolve_transposed(x).flatten(2)
    else:
        return NotImplemented
    return y if bias is None else y + bias[:, None]


@decomposes("convolution_backward")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    is_transposed = options[3]
    source, result = (grad, x) if is_transposed else (x, grad)
    windows = _Windows(source.shape, weight, options)
    to_x = windows.convolve(grad) if is_transposed else windows.convolve_transposed(grad)
    to_weight = windows.by_position(result).mT.bmm(windows.gather(source))
    to_weight = to_weight.reshape(len(weight), *windows.kernel, -1).movedim(-1, 1)
    return to_x, to_weight, grad.flatten(2).sum((0, 2))
