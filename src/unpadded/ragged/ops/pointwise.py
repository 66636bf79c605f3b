"""Elementwise functions, and broadcasting between ragged and dense operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded.ragged.arrays import from_array
from unpadded.ragged.flat import Flat, check_same_lengths
from unpadded.ragged.ops.axes import Function, rewrap
from unpadded.ragged.ops.unknown_lengths import level_of


def pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    return rewrap(*call_aligned(func, args, kwargs))


def in_place(func: Function, target: Any, *args: Any, **kwargs: Any) -> Any:
    deepest = _deepest([target, *args, *kwargs.values()])
    if target is not deepest:
        raise TypeError(
            f"A result of shape {deepest.shape} cannot be written into a tensor of shape "
            f"{tuple(target.shape)}. Use the form that is not in place: a = a + b."
        )
    return pointwise(func, target, *args, **kwargs)


def where(func: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise TypeError("Give it a condition and two values, or select tokens with r[mask].")
    return pointwise(func, *args, **kwargs)


def convert(func: Function, input: Flat | Tensor, *args: Any, **kwargs: Any) -> Any:
    """`to` and `type_as`, whose other tensor gives only a dtype and a device."""
    others = [arg.tokens if isinstance(arg, Flat) else arg for arg in args]
    if isinstance(input, Flat):
        return rewrap(input, func(input.tokens, *others, **kwargs))
    return func(input, *others, **kwargs)


def on_tokens(func: Function, input: Flat, *args: Any, **kwargs: Any) -> Any:
    """A function whose answer does not depend on how the tokens are cut into sequences."""
    return func(input.tokens, *args, **kwargs)


def compare(func: Function, input: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.equal`, to which other lengths are an answer and no error."""
    if not (isinstance(input, Flat) and isinstance(other, Flat) and input.depth == other.depth):
        return False
    same_lengths = all(map(torch.equal, input.levels, other.levels))
    return same_lengths and func(input.tokens, other.tokens, *args, **kwargs)


def compare_aligned(func: Function, *args: Any, **kwargs: Any) -> Any:
    return call_aligned(func, args, kwargs)[1]


def call_aligned(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Flat, Any]:
    """The operand whose levels the result has, and `func` of the tokens of all the operands."""
    deepest = _deepest([*args, *kwargs.values()])
    args = [align(arg, deepest) for arg in args]
    return deepest, func(*args, **{key: align(arg, deepest) for key, arg in kwargs.items()})


def align(operand: Any, like: Flat) -> Any:
    """`operand` as a tensor that broadcasts against the tokens of `like`."""
    if operand is like:
        return like.tokens
    shape: tuple[int | None, ...]
    if isinstance(operand, np.ndarray):
        operand = from_array(operand)
    if isinstance(operand, Tensor):
        if operand.ndim <= len(like.features):
            return operand
        shape = tuple(operand.shape)
        operand = Flat(operand[(None,) * (like.ndim - operand.ndim)])
    elif isinstance(operand, Flat):
        shape = operand.shape
    else:
        return operand
    if operand.ndim != like.ndim:
        raise ValueError(
            f"Broadcasting shapes {like.shape} and {shape} would move a ragged axis. Give both "
            "the same number of axes, by adding feature axes with unsqueeze(-1)."
        )
    missing = like.depth - operand.depth
    if any(size != 1 for size in operand.features[:missing]):
        raise ValueError(
            f"Shape {shape} does not broadcast against {like.shape}: it needs size 1 on each "
            "ragged axis that it lacks. For one row for each sequence, use x.unsqueeze(1); for "
            "padded steps, Ragged.from_padded(x, r.lengths)."
        )
    tokens = operand.tokens.flatten(0, missing)
    if operand.depth == 0 and (level := level_of(like)):
        return level.steps.spread(tokens)
    if operand.depth == 0 and type(rows := tokens.shape[0]) is int and rows == 1:
        return tokens
    check_same_lengths(like, operand, operand.depth)
    return like.spread(tokens, operand.depth) if missing else tokens


def _deepest(operands: Sequence[Any]) -> Flat:
    return max((flat for flat in operands if isinstance(flat, Flat)), key=lambda flat: flat.depth)
