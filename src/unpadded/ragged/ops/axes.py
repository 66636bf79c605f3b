"""What the rules share: reading `dim`, and putting the levels back around a result."""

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


def rewrap(flat: Flat, result: Any) -> Any:
    """`flat`'s levels around each tensor of `result`, which has a row for each token."""
    if isinstance(result, Tensor):
        return flat.with_tokens(result)
    if isinstance(result, (tuple, list)):
        return type(result)([rewrap(flat, part) for part in result])
    return result
