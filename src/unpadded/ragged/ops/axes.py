"""What the rules share: reading `dim`, and putting the levels back around a result."""

import string
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from unpadded.ragged.flat import Flat

Function: TypeAlias = Callable[..., Any]
Dims: TypeAlias = int | Sequence[int] | None


def feature_axis(flat: Flat, dim: int, *, inserting: bool = False) -> int:
    """The axis of the tokens that `dim` names, if it is a feature axis."""
    axis = flat.axis(dim, inserting=inserting)
    if axis > flat.depth:
        return axis - flat.depth
    if inserting:
        raise TypeError(
            f"A new axis at dim {dim} would move a ragged axis of shape {flat.shape}. Insert it "
            f"among the features, at dim {flat.depth + 1} or later."
        )
    raise TypeError(
        f"dim {dim} is {'a ragged' if axis else 'the batch'} axis of shape {flat.shape}, and this "
        f"works only on feature axes, from dim {flat.depth + 1} on. To select sequences or steps, "
        "use r[rows], r[:, start:stop] or r.chunks(steps); for a dense tensor, r.to_padded()."
    )


def refuse_batch_axis(axes: list[int]) -> None:
    if 0 in axes:
        raise TypeError(
            "dim 0 is the batch, so this would mix sequences. Use dim=1 to work along each "
            "sequence, r.flat_values to work over all tokens, or r[rows] to reorder the batch."
        )


def require_features(flat: Flat, count: int) -> None:
    """Raises if a function of the last `count` axes would reach a ragged one."""
    if len(flat.features) < count:
        raise TypeError(
            f"This works on the last {count} of the axes {flat.shape}, so it would mix the steps "
            "of a ragged axis. Give each token a feature axis with r.unsqueeze(-1), or reduce "
            "along the steps with r.sum(dim) or r.mean(dim)."
        )


def einsum_terms(equation: str, operands: Sequence[Flat]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with unused ones for an ellipsis."""
    inputs, arrow, output = str(equation).replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms, widest = [], 0
    for term, operand in zip(inputs.split(","), operands, strict=False):
        hidden = max(operand.ndim - len(term) + 3, 0) if "..." in term else 0
        terms.append(term.replace("...", spare[:hidden][::-1]))
        widest = max(widest, hidden)
    lengths = [operand.ndim for operand in operands]
    if not arrow or inputs.count(",") != len(terms) - 1 or list(map(len, terms)) != lengths:
        raise TypeError(f"{equation!r} needs a letter for each axis of each operand, and a '->'.")
    return terms, output.replace("...", spare[:widest][::-1])


def rewrap(flat: Flat, result: Any) -> Any:
    """`flat`'s levels around each tensor of `result`, which has a row for each token."""
    if isinstance(result, Tensor):
        return flat.with_tokens(result)
    if isinstance(result, (tuple, list)):
        return type(result)([rewrap(flat, part) for part in result])
    return result
