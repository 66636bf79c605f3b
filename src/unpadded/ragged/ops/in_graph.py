"""The rules that work along the steps, for a `Ragged` whose lengths are data in a graph.

They come before those of the table, and return `NotImplemented` to leave a case to it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import assert_in_graph
from unpadded._tracing import refuse_to_read_lengths
from unpadded.ragged import traced
from unpadded.ragged.any_length import AnyLength
from unpadded.ragged.flat import Flat, check_same_lengths
from unpadded.ragged.ops import unknown_lengths
from unpadded.ragged.rows import take_rows

_IS_EMPTY = (
    "A sequence is empty, so it has no such step or extreme. Pass default=, where it is taken."
)


def apply(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name in ("matmul", "einsum"):
        return _product(name, args)
    if name not in _RULES or not (args and isinstance(args[0], Flat)):
        return NotImplemented
    return _RULES[name](*args, **kwargs)


def _innermost(flat: Flat) -> AnyLength:
    steps = traced.TracedSteps(flat.levels[-1], flat.tokens.shape[0], flat.tokens.device)
    return AnyLength(steps, refuse_to_read_lengths)


def _with_level(tokens: Tensor, level: Any) -> Flat:
    return Flat(tokens, (level,))


def _along_innermost(name: str, input: Flat, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    axes, outer = [] if dim is None else input.axes(dim), input.depth - 1
    if min(axes, default=0) != input.depth:
        return NotImplemented
    level, inner = _innermost(input), [axis - outer for axis in axes]
    dim = inner if isinstance(dim, Sequence) else inner[0]
    result = unknown_lengths.RULES[name](
        level, _with_level(input.tokens, level), dim, *args, **kwargs
    )
    if level.needs_tokens:
        assert_in_graph((level.steps.lengths > 0).all(), _IS_EMPTY)
    if isinstance(result, Flat):
        return input.with_tokens(result.tokens)
    return Flat(result, input.levels[:-1])


def _product(name: str, args: Sequence[Any]) -> Any:
    operands = (
        args[1] if name == "einsum" and isinstance(args[1], Sequence) else args[name == "einsum" :]
    )
    flats = [operand for operand in operands if isinstance(operand, Flat)]
    if any(flat.depth != 1 for flat in flats):
        return NotImplemented
    for other in flats[1:]:
        check_same_lengths(flats[0], other, 1)
    level = _innermost(flats[0])
    given = [_with_level(x.tokens, level) if isinstance(x, Flat) else x for x in operands]
    result = unknown_lengths.RULES[name](level, *args[: name == "einsum"], *given)
    return flats[0].with_tokens(result.tokens) if isinstance(result, Flat) else result


def _extreme(
    op: str, has_values: bool, input: Flat, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    """`max`, `argmax` and their opposites. Of equals the first wins, and so does a NaN."""
    if kwargs or not isinstance(dim, int) or input.axis(dim) != input.depth:
        return NotImplemented
    steps, tokens = _innermost(input).steps, input.tokens
    assert_in_graph((steps.lengths > 0).all(), _IS_EMPTY)
    wins = (tokens == steps.spread(steps.pool(op, tokens.detach()))) | (tokens != tokens)
    column = (-1, *[1] * len(input.features))
    indices = steps.pool("amin", steps.numbers.view(column).where(wins, tokens.shape[0]))
    rows = input.levels[-1][:-1].to(tokens.device).view(column) + indices
    values = _with_spare_row(tokens).gather(0, rows.clamp(0, tokens.shape[0]))
    found = [Flat(t.unsqueeze(1) if keepdim else t, input.levels[:-1]) for t in (values, indices)]
    kind: Any = torch.return_types.max if op == "amax" else torch.return_types.min
    return kind(found) if has_values else found[1]


def _with_spare_row(tokens: Tensor) -> Tensor:
    """For an empty sequence to read."""
    return torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])


def pick_step(flat: Flat, step: int, default: float | Tensor | None = None) -> Flat:
    """Of each innermost sequence."""
    starts, stops, tokens = flat.levels[-1][:-1], flat.levels[-1][1:], flat.tokens
    rows = (starts if step >= 0 else stops) + step
    exists = (rows >= starts) & (rows < stops)
    found = take_rows(_with_spare_row(tokens), rows.where(exists, tokens.shape[0]))
    if default is None:
        assert_in_graph(exists.all(), _IS_EMPTY)
    else:
        otherwise = torch.as_tensor(default, dtype=tokens.dtype, device=tokens.device)
        found = found.where(exists.to(tokens.device).view(-1, *[1] * len(flat.features)), otherwise)
    return Flat(found, flat.levels[:-1])


def slice_steps(flat: Flat, start: int | None, stop: int | None, stride: int) -> Flat:
    """Of each innermost sequence."""
    lengths = traced.lengths_of(flat.levels[-1])

    def bound(step: int) -> Tensor:
        return (lengths + step).clamp(min=0) if step < 0 else lengths.clamp(max=step)

    first, last = bound(start or 0), lengths if stop is None else bound(stop)
    kept = (last - first + stride - 1).clamp(min=0) // stride
    rows = traced.spans(flat.levels[-1][:-1] + first, kept, stride)
    return Flat(take_rows(flat.tokens, rows), (*flat.levels[:-1], traced.offsets_of(kept)))


def _flip(input: Flat, *given: Any, dims: Any = ()) -> Any:
    if input.axes(given[0] if len(given) == 1 else given or dims) != [input.depth]:
        return NotImplemented
    offsets, total = input.levels[-1], input.tokens.shape[0]
    rows = traced.spans(offsets[1:] - 1, traced.lengths_of(offsets), -1, total)
    return input.with_tokens(take_rows(input.tokens, rows))


_RULES: dict[str, Any] = {
    **{
        name: partial(_along_innermost, name)
        for name in ("softmax", "log_softmax", "sum", "mean", "logsumexp", "amax", "amin")
    },
    "max": partial(_extreme, "amax", True),
    "min": partial(_extreme, "amin", True),
    "argmax": partial(_extreme, "amax", False),
    "argmin": partial(_extreme, "amin", False),
    "flip": _flip,
}
