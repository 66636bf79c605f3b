"""The rules that work along the steps, for a `Ragged` whose lengths are not known.

They come before those of the table, and return `NotImplemented` to leave a case to it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded.ragged.any_length import AnyLength, Steps
from unpadded.ragged.flat import Flat, as_flat
from unpadded.ragged.ops.axes import Dims, Function, einsum_terms


def level_of(operand: Any) -> AnyLength | None:
    if isinstance(operand, (list, tuple)):
        return next(filter(None, map(level_of, operand)), None)
    level: object = operand.levels[0] if isinstance(operand, Flat) and operand.levels else None
    return level if isinstance(level, AnyLength) else None


def _peak(steps: Steps, x: Tensor) -> Tensor:
    return steps.pool("amax", x.detach())


def _softmax(steps: Steps, x: Tensor) -> Tensor:
    weights = (x - steps.spread(_peak(steps, x))).exp()
    return weights / steps.spread(steps.pool("sum", weights))


def _log_softmax(steps: Steps, x: Tensor) -> Tensor:
    x = x - steps.spread(_peak(steps, x))
    return x - steps.spread(steps.pool("sum", x.exp())).log()


def _along(
    function: Function, level: AnyLength, input: Flat, dim: int, dtype: Any = None, **_: Any
) -> Any:
    if dim is None or input.axis(dim) != 1:
        return NotImplemented
    tokens = input.tokens.to(dtype or input.tokens.dtype)
    return input.with_tokens(function(level.steps, tokens))


def _column(per_row: Tensor, like: Tensor) -> Tensor:
    return per_row.view(-1, *[1] * (like.dim() - 1))


def _sum(level: AnyLength, x: Tensor) -> Tensor:
    return level.steps.pool("sum", x if x.is_floating_point() else x.long())


def _mean(level: AnyLength, x: Tensor) -> Tensor:
    counts = _column(level.steps.lengths, x)
    return (_sum(level, x) / counts.clamp(min=1)).masked_fill(counts == 0, math.nan)


def _logsumexp(level: AnyLength, x: Tensor) -> Tensor:
    peak = _peak(level.steps, x)
    peak = peak.masked_fill(peak.isinf(), 0)
    return _sum(level, (x - level.steps.spread(peak)).exp()).log() + peak


def _extreme(op: str, level: AnyLength, x: Tensor) -> Tensor:
    steps, extreme = level.steps, level.steps.pool(op, x)
    if steps.has_gradients or not x.requires_grad:
        return extreme
    # Ties share the gradient.
    wins = x == steps.spread(extreme)
    share = steps.pool("sum", x.where(wins, 0)) / _sum(level, wins).clamp(min=1)
    return share.where(extreme.isinf(), extreme + (share - share.detach()))


def _reduce(
    function: Function,
    on_features: Function,
    level: AnyLength,
    input: Flat,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    default: float | None = None,
) -> Any:
    axes = [] if dim is None else input.axes(dim)
    if 1 not in axes or 0 in axes:
        return NotImplemented
    level.needs_tokens |= on_features in (torch.amax, torch.amin) and default is None
    tokens, features = input.tokens.to(dtype or input.tokens.dtype), [a - 1 for a in axes if a > 1]
    reduced = function(level, on_features(tokens, features, keepdim) if features else tokens)
    if default is not None:
        reduced = reduced.masked_fill(_column(level.steps.lengths, reduced) == 0, default)
    return reduced.unsqueeze(1) if keepdim else reduced


def _matmul(level: AnyLength, input: Flat | Tensor, other: Flat | Tensor) -> Any:
    """`[batch, steps*, m] @ [batch, m, n]`."""
    if not (
        isinstance(input, Flat) and isinstance(other, Tensor) and input.ndim == other.ndim == 3
    ):
        return NotImplemented
    return input.with_tokens((input.tokens[:, None] @ level.steps.spread(other))[:, 0])


def _einsum(level: AnyLength, equation: str, *given: Any) -> Any:
    operands = list(map(as_flat, given[0] if isinstance(given[0], Sequence) else given))
    terms, output = einsum_terms(equation, operands)
    pairs = list(zip(operands, terms, strict=True))
    batch, steps = next((term[0], term[1]) for operand, term in pairs if operand.depth)
    ragged = [level_of(flat) is level and term[:2] == batch + steps for flat, term in pairs]
    dense = [not flat.depth and steps not in term and batch not in term[1:] for flat, term in pairs]
    is_placed = output[:1] == batch and steps not in output[2:]
    if not (is_placed and all(a or b for a, b in zip(ragged, dense, strict=True))):
        return NotImplemented
    tensors = [
        level.steps.spread(flat.tokens) if not flat.depth and batch in term else flat.tokens
        for flat, term in pairs
    ]
    tokens = torch.einsum(f"{','.join(terms)}->{output}".replace(steps, ""), *tensors)
    if steps not in output:
        return level.steps.pool("sum", tokens)
    return next(flat for flat in operands if flat.depth).with_tokens(tokens)


RULES: dict[str, Function] = {
    "softmax": partial(_along, _softmax),
    "log_softmax": partial(_along, _log_softmax),
    "sum": partial(_reduce, _sum, torch.sum),
    "mean": partial(_reduce, _mean, torch.mean),
    "logsumexp": partial(_reduce, _logsumexp, torch.logsumexp),
    "amax": partial(_reduce, partial(_extreme, "amax"), torch.amax),
    "amin": partial(_reduce, partial(_extreme, "amin"), torch.amin),
    "matmul": _matmul,
    "einsum": _einsum,
}
