"""Losses. A loss has a value for each row, and keeps the LoD."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.errors import EnforceNotMet
from unpadded.fluid.layers.activations import square
from unpadded.fluid.layers.indexing import plain_ids
from unpadded.fluid.layers.reductions import reduce_mean
from unpadded.fluid.op_types import defines
from unpadded.fluid.variable import Variable

_LOG_OF_ZERO = -1e20  # Paddle's stand-in for minus infinity


def cross_entropy(
    input: Variable, label: Variable, soft_label: bool = False, ignore_index: int = -100
) -> Variable:
    """`input` holds probabilities. An ignored row gives 0."""
    return apply(_cross_entropy, input, label, soft_label=soft_label, ignore_index=ignore_index)


@defines("cross_entropy cross_entropy2: X Label -> Y")
def _cross_entropy(
    probs: Tensor, label: Tensor, *, soft_label: bool = False, ignore_index: int = -100
) -> Tensor:
    if soft_label:
        return _weigh(_log(probs), label, -1)
    return -_log(_pick(probs, label, -1, ignore_index, 1.0))


def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Variable | list[Variable]:
    attrs = {"soft_label": soft_label, "ignore_index": ignore_index, "axis": axis}
    attrs["return_softmax"] = return_softmax
    results = Layer("softmax_with_cross_entropy").emit(_softmax_loss, [logits, label], attrs)
    return results if return_softmax else results[0]


@defines("softmax_with_cross_entropy: Logits Label -> Loss Softmax")
def _softmax_loss(
    logits: Tensor,
    label: Tensor,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    axis: int = -1,
    return_softmax: bool = True,
) -> list[Tensor]:
    logs = logits.log_softmax(axis)
    loss = _weigh(logs, label, axis) if soft_label else -_pick(logs, label, axis, ignore_index)
    return [loss, logs.exp()] if return_softmax else [loss]


def sigmoid_cross_entropy_with_logits(
    x: Variable,
    label: Variable,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
) -> Variable:
    return apply(_sigmoid_loss, x, label, name=name, ignore_index=ignore_index, normalize=normalize)


@defines("sigmoid_cross_entropy_with_logits: X Label -> Out")
def _sigmoid_loss(
    x: Tensor, label: Tensor, *, ignore_index: int = -100, normalize: bool = False
) -> Tensor:
    _check_shape(label, x.shape)
    counts = label != ignore_index
    loss = torch.where(counts, F.softplus(x) - x * label.detach(), 0.0)
    return loss / counts.sum().clamp(min=1) if normalize else loss


def square_error_cost(input: Variable, label: Variable) -> Variable:
    layer = Layer("square_error_cost")
    x, label = layer.variable(input), layer.variable(label)
    if not x.spec.admits((-1, *label.shape[1:])):  # or they would broadcast
        raise EnforceNotMet(
            f"The label has shape {list(label.shape)}, but must have {list(x.shape)}.\n"
            f"In {layer.type}, built at {layer.origin}"
        )
    return square(x - label)


def mse_loss(input: Variable, label: Variable) -> Variable:
    return reduce_mean(square_error_cost(input, label))


def rank_loss(
    label: Variable, left: Variable, right: Variable, name: str | None = None
) -> Variable:
    """The logistic loss of `left - right`, where `label` is 1 if the left should be higher."""
    return apply(_rank_loss, label, left, right, name=name)


@defines("rank_loss: Label Left Right -> Out", "drop")
def _rank_loss(label: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _sigmoid_loss(left - right, label)


def margin_rank_loss(
    label: Variable, left: Variable, right: Variable, margin: float = 0.1, name: str | None = None
) -> Variable:
    """The hinge loss of `left - right`, where `label` is 1 or -1."""
    return apply(_margin_loss, label, left, right, name=name, margin=margin)


@defines("margin_rank_loss: Label X1 X2 -> Out; Activated", "drop")
def _margin_loss(label: Tensor, left: Tensor, right: Tensor, *, margin: float = 0.0) -> Tensor:
    _check_shape(label, left.shape)
    return (margin - label.detach() * (left - right)).relu()


def log_loss(
    input: Variable, label: Variable, epsilon: float = 1e-4, name: str | None = None
) -> Variable:
    return apply(_log_loss, input, label, name=name, epsilon=epsilon)


@defines("log_loss: Predicted Labels -> Loss")
def _log_loss(probs: Tensor, label: Tensor, *, epsilon: float = 1e-4) -> Tensor:
    _check_shape(label, probs.shape)
    label = label.detach()
    return -label * (probs + epsilon).log() - (1 - label) * (1 - probs + epsilon).log()


def bpr_loss(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """The mean, over the other classes, of the logistic loss of ranking the label above them."""
    return apply(_bpr_loss, input, label, name=name)


@defines("bpr_loss: X Label -> Y")
def _bpr_loss(scores: Tensor, label: Tensor) -> Tensor:
    losses = F.softplus(scores - _pick(scores, label, -1, -100))
    others = losses.scatter(-1, plain_ids(label).unsqueeze(-1), 0.0)
    return others.sum(-1, keepdim=True) / (scores.shape[-1] - 1)


def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: object = "float32",
    name: str | None = None,
) -> Variable:
    return apply(_smooth, label, prior_dist, name=name, epsilon=epsilon)


@defines("label_smooth: X PriorDist? -> Out")
def _smooth(label: Tensor, prior: Tensor | None, *, epsilon: float = 0.0) -> Tensor:
    return (1 - epsilon) * label + epsilon * (1 / label.shape[-1] if prior is None else prior)


def _log(probs: Tensor) -> Tensor:
    return probs.log().clamp(min=max(_LOG_OF_ZERO, torch.finfo(probs.dtype).min))


def _weigh(logs: Tensor, label: Tensor, axis: int) -> Tensor:
    _check_shape(label, logs.shape)
    return -(label.detach() * logs).sum(axis, keepdim=True)


def _pick(scores: Tensor, label: Tensor, axis: int, ignored: int, filler: float = 0.0) -> Tensor:
    if label.dim() == scores.dim() - 1:
        label = label.unsqueeze(axis)
    shape = list(scores.shape)
    shape[axis] = 1
    _check_shape(label, tuple(shape))
    label = plain_ids(label.unsqueeze(-1))
    is_ignored = label == ignored
    return scores.gather(axis, label.masked_fill(is_ignored, 0)).masked_fill(is_ignored, filler)


def _check_shape(label: Tensor, shape: tuple[int, ...]) -> None:
    if label.shape != shape:
        raise ValueError(f"The label has shape {list(label.shape)}, but must have {list(shape)}.")
