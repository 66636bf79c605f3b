"""Softmax and the normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded.compiler.lower.tables import MaybeTensor, decomposes
from unpadded.compiler.refusal import Refusal

Triple = tuple[MaybeTensor, MaybeTensor, MaybeTensor]


@decomposes("_softmax", widen=True)
def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@decomposes("_log_softmax", widen=True)
def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x = x - x.amax(dim, keepdim=True)
    return x - x.exp().sum(dim, keepdim=True).log()


@decomposes("_softmax_backward_data", widen=True)
def _softmax_backward(grad: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return y * (grad - (grad * y).sum(dim, keepdim=True))


@decomposes("_log_softmax_backward_data", widen=True)
def _log_softmax_backward(grad: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return grad - y.exp() * grad.sum(dim, keepdim=True)


def _affine(x: Tensor, weight: MaybeTensor, bias: MaybeTensor = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardize(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _standardize_backward(grad: Tensor, standard: Tensor, scale: Tensor) -> Tensor:
    along = (grad * standard).mean(-1, keepdim=True)
    return (grad - grad.mean(-1, keepdim=True) - standard * along) * scale


@decomposes("native_layer_norm", widen=True)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: MaybeTensor, bias: MaybeTensor, eps: float
) -> Triple:
    standard, mean, scale = _standardize(x.flatten(-len(shape)), eps)
    return _affine(standard.view_as(x), weight, bias), mean, scale


@decomposes("native_layer_norm_backward", widen=True)
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: MaybeTensor,
    *_: Any,
) -> Triple:
    rows = (mean.numel(), -1)
    scale = scale.reshape(rows)
    standard = (x.reshape(rows) - mean.reshape(rows)) * scale
    to_x = _standardize_backward(_affine(grad, weight).reshape(rows), standard, scale)
    return to_x, (grad.reshape(rows) * standard).sum(0), grad.reshape(rows).sum(0)


def _by_channel(parameter: MaybeTensor) -> MaybeTensor:
    return None if parameter is None else parameter[:, None]


def _channels(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1)


@decomposes("native_group_norm", widen=True)
def _group_norm(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *options: Any) -> Triple:
    rows, _, _, groups, eps = options
    standard, mean, scale = _standardize(x.reshape(rows, groups, -1), eps)
    standard = _channels(standard.view_as(x))
    return _affine(standard, _by_channel(weight), _by_channel(bias)), mean, scale


@decomposes("native_group_norm_backward", widen=True)
def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: MaybeTensor, *_: Any
) -> Triple:
    grad, scale = _channels(grad), scale[..., None]
    standard = (x.reshape(*mean.shape, -1) - mean[..., None]) * scale
    weighted = _affine(grad, _by_channel(weight)).reshape_as(standard)
    to_weight = (grad * standard.reshape_as(grad)).sum((0, 2))
    return _standardize_backward(weighted, standard, scale), to_weight, grad.sum((0, 2))


@decomposes("native_batch_norm", widen=True)
def _batch_norm(
    x: Tensor, weight: MaybeTensor, bias: MaybeTensor, mean: Tensor, variance: Tensor, *options: Any
) -> Triple:
    is_training, _, eps = options
    if not is_training:
        standard = (_channels(x) - mean[:, None]) * (variance[:, None] + eps).rsqrt()
        return _affine(standard, _by_channel(weight), _by_channel(bias)), None, None
    if mean is not None:
        action = "mixes rows, with a batch norm in training mode"
        raise Refusal(action, "Use a layer norm, or call eval() on the batch norm,")
    # Instance norm comes here too, with its rows folded into the channels.
    by_channel = _channels(x).transpose(0, 1)
    standard, mean, scale = _standardize(by_channel.flatten(1), eps)
    y = _affine(standard, _by_channel(weight), _by_channel(bias))
    return y.view_as(by_channel).transpose(0, 1), mean, scale


@decomposes("native_batch_norm_backward", widen=True)
def _batch_norm_backward(grad: Tensor, x: Tensor, weight: MaybeTensor, *options: Any) -> Triple:
    running_mean, running_variance, mean, scale, is_training, eps, _ = options
    if not is_training:
        mean, scale = running_mean, (running_variance + eps).rsqrt()
    rows, scale = len(x), scale[:, None]
    grad, x = (_channels(t).transpose(0, 1).flatten(1) for t in (grad, x))
    standard, weighted = (x - mean[:, None]) * scale, _affine(grad, _by_channel(weight))
    to_x = _standardize_backward(weighted, standard, scale) if is_training else weighted * scale
    return to_x.unflatten(1, (rows, -1)).transpose(0, 1), (grad * standard).sum(1), grad.sum(1)


@decomposes("_weight_norm_interface_backward", widen=True)
def _weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norm
    to_length = (grad * unit).sum_to_size(norm.shape)
    return (grad - unit * to_length) * (length / norm), to_length
