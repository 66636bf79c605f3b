"""`@` and `einsum`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from unpadded.ragged.flat import Flat, as_flat, check_same_lengths
from unpadded.ragged.ops.axes import Function, einsum_terms
from unpadded.ragged.ops.groups import Blocks, Groups
from unpadded.ragged.ops.pointwise import align, pointwise
from unpadded.ragged.ops.refusals import KEEP_THE_STEPS


def matmul(func: Function, input: Flat | Tensor, other: Flat | Tensor) -> Any:
    left, right = as_flat(input), as_flat(other)
    if left.depth and left.features and not right.depth and right.ndim <= 2:
        return left.with_tokens(left.tokens @ right.tokens)
    if all(len(side.features) >= 2 for side in (left, right) if side.depth):
        # Every token is a matrix, so the batch and the steps broadcast as they do elementwise.
        return pointwise(torch.matmul, input, other)
    if len(left.features) == 1 and right.depth < left.depth and right.ndim <= left.ndim:
        return _by_a_matrix_for_each_sequence(left, other)
    raise TypeError(
        f"Shapes {left.shape} and {right.shape} would contract or pair up a ragged axis. "
        + KEEP_THE_STEPS
    )


def reflected_matmul(func: Function, input: Flat, other: Any) -> Any:
    return matmul(func, other, input) if isinstance(other, (Flat, Tensor)) else NotImplemented


def _by_a_matrix_for_each_sequence(left: Flat, other: Flat | Tensor) -> Flat:
    """`[batch, steps*, m] @ [batch, m, n]`, without a copy of the matrix for every token."""
    count = left.count(left.depth - 1)
    shape = (count, *as_flat(other).tokens.shape[-2:])
    sequences = Flat(torch.empty(shape, device="meta"), left.levels[:-1])
    matrices = align(other, sequences).expand(shape)
    layout = Blocks(Groups(left, [left.depth]))
    pairs = zip(layout.of_tokens(left.tokens, 0), layout.of_groups(matrices), strict=True)
    return left.with_tokens(layout.per_token([block @ rows for block, rows in pairs]))


def einsum(func: Function, equation: str, *given: Any) -> Flat:
    """Keeps the batch and the outer levels in front, and keeps or sums the innermost steps."""
    listed = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    operands = list(map(as_flat, listed))
    terms, output = einsum_terms(equation, operands)
    deepest, term = max(zip(operands, terms, strict=True), key=lambda pair: pair[0].depth)
    depth = deepest.depth
    outer, steps = term[:depth], term[depth]

    def starts_with(term: str, leading: str) -> bool:
        return term.startswith(leading) and not set(term[len(leading) :]) & {*outer, steps}

    keeps_steps = starts_with(output, outer + steps)
    if not (keeps_steps or starts_with(output, outer)) or len({*outer, steps}) <= depth:
        _refuse(equation, f"must give a result that starts with '{outer}{steps}' or '{outer}'")
    layout = Blocks(Groups(deepest, [depth]))
    columns: list[list[Tensor]] = []
    for operand, term in zip(operands, terms, strict=True):
        if operand.depth == depth and starts_with(term, outer + steps):
            check_same_lengths(deepest, operand, depth)
            columns.append(layout.of_tokens(operand.tokens, 0))
        elif operand.depth == depth - 1 and starts_with(term, outer):
            check_same_lengths(deepest, operand, depth - 1)
            columns.append(layout.of_groups(operand.tokens))
        elif operand.depth == 0 and starts_with(term, ""):
            columns.append([operand.tokens] * len(layout))
        else:
            _refuse(equation, f"would move or pair up a ragged axis in '{term}'")
    # A block has one axis for the batch and all the outer levels.
    merged = f"{','.join(terms)}->{output}".replace(outer, outer[0])
    blocks = [func(merged, *row) for row in zip(*columns, strict=True)]
    if keeps_steps:
        return deepest.with_tokens(layout.per_token(blocks))
    return Flat(layout.per_group(blocks), deepest.levels[:-1])


def _refuse(equation: str, fault: str) -> NoReturn:
    raise TypeError(
        f"{equation!r} {fault}. With a Ragged, write it as 'bthd,bhd->bth' or 'bth,bthd->bhd'."
    )
