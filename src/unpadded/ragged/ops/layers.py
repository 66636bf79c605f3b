"""The functions behind per-token modules, and the losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded.ragged.flat import Flat, as_flat, check_same_lengths
from unpadded.ragged.ops.axes import Function, feature_axis, require_features, rewrap
from unpadded.ragged.ops.pointwise import call_aligned
from unpadded.ragged.ops.shapes import on_feature_axis


def per_token(features: int, func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """A function of each token's last `features` axes, whose other arguments are weights."""
    if any(isinstance(arg, Flat) for arg in (*args, *kwargs.values())):
        raise TypeError("Only its first argument can be a Ragged: the weights must be dense.")
    require_features(input, features)
    return rewrap(input, func(input.tokens, *args, **kwargs))


def by_id(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    return per_token(0, func, as_ids(input), *args, **kwargs)


def as_ids(ids: Any) -> Any:
    """Lists that are all empty give floats, through no choice of the caller's."""
    is_float = isinstance(ids, Flat) and ids.tokens.is_floating_point()
    return ids.with_tokens(ids.tokens.long()) if is_float and ids.tokens.shape == (0,) else ids


def normalization(
    func: Function, input: Flat, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    return per_token(len(normalized_shape), func, input, normalized_shape, *args, **kwargs)


def prelu(func: Function, input: Flat, weight: Tensor) -> Any:
    if weight.numel() != 1:
        raise TypeError(
            "It takes dim 1 for the channels, and that is a ragged axis. For a slope for each "
            "feature, use torch.where(r > 0, r, weight * r)."
        )
    return per_token(0, func, input, weight)


def bilinear(func: Function, input1: Any, input2: Any, weight: Tensor, bias: Any = None) -> Any:
    first, second = _matching(input1, input2)
    require_features(first, 1)
    return first.with_tokens(func(first.tokens, second.tokens, weight, bias))


def cosine_similarity(func: Function, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    axis = feature_axis(max(as_flat(x1), as_flat(x2), key=lambda flat: flat.depth), dim)
    deepest, result = call_aligned(
        lambda *pair: func(*torch.broadcast_tensors(*pair), axis, eps), (x1, x2), {}
    )
    return deepest.with_tokens(result)


def pairwise_distance(func: Function, x1: Any, x2: Any, *args: Any, **kwargs: Any) -> Any:
    deepest, result = call_aligned(func, (x1, x2, *args), kwargs)
    require_features(deepest, 1)
    return deepest.with_tokens(result)


def by_index(position: int, func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """`scatter` and the like, along a feature axis. All their tensors must have the same levels."""

    def tokens(arg: Any) -> Any:
        return _matching(input, arg)[1].tokens if isinstance(arg, (Flat, Tensor)) else arg

    keywords = {key: tokens(arg) for key, arg in kwargs.items()}
    return on_feature_axis(position, None, func, input, *map(tokens, args), **keywords)


def vector_loss(operands: int, func: Function, *args: Any, **kwargs: Any) -> Any:
    """A loss that takes each token's vector for one sample. Its first `operands` are ragged."""
    if len(args) < operands:
        raise TypeError(f"Give its first {operands} arguments by position.")
    flats = [_matching(args[0], arg)[1] for arg in args[:operands]]
    if len(flats[0].features) != 1:
        raise TypeError(f"Each token must be one vector, but the shape is {flats[0].shape}.")
    loss = func(*(flat.tokens for flat in flats), *args[operands:], **kwargs)
    return flats[0].with_tokens(loss) if loss.ndim else loss


def elementwise_loss(func: Function, *args: Any, **kwargs: Any) -> Any:
    flat, loss = call_aligned(func, args, kwargs)
    return flat.with_tokens(loss) if loss.ndim else loss


def class_loss(func: Function, input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """The classes are the last axis, where torch has them second: the steps are there."""
    scores, labels = _matching(input, target)
    require_features(scores, 1)
    labels = as_ids(labels)
    if labels.features not in (scores.features[:-1], scores.features):
        raise ValueError(
            f"Scores of shape {scores.shape} need labels of shape {scores.shape[:-1]}, or "
            f"probabilities of their own shape, but the target has shape {labels.shape}. "
            "The classes are the last axis."
        )
    axes = scores.tokens.ndim - 2
    loss = func(scores.tokens.flatten(0, axes), labels.tokens.flatten(0, axes), *args, **kwargs)
    return scores.with_tokens(loss.view(scores.tokens.shape[:-1])) if loss.ndim else loss


def _matching(first: Flat | Tensor, second: Flat | Tensor) -> tuple[Flat, Flat]:
    first, second = as_flat(first), as_flat(second)
    if first.depth != second.depth:
        raise TypeError(
            f"Shapes {first.shape} and {second.shape} must have the same ragged axes. For a padded "
            "tensor, use Ragged.from_padded(x, r.lengths); for flat tokens, r.with_flat_values(x)."
        )
    check_same_lengths(first, second, first.depth)
    return first, second
