"""Reading the arguments of the `torch.nn.utils.rnn` utilities, and refusing what torch garbles."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded.errors import SequenceError
from unpadded.ragged.columns import cells_of
from unpadded.ragged.integers import view_integers
from unpadded.ragged.offsets import IndexArray, Integers, read_integers
from unpadded.ragged.padding import check_count, check_longest, check_padding_value

_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


def read_sequences(given: Iterable[Tensor]) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Sequences whose tokens agree in feature shape and dtype, and their lengths."""
    if not isinstance(given, Iterable):
        raise SequenceError(
            f"Expected iterable for input sequences, but got arg of type: {type(given)}."
        )
    sequences = tuple(given)
    if not sequences:
        raise SequenceError("received an empty list of sequences, and needs at least one.")
    lengths = _lengths_if_alike(sequences)
    if lengths is None:
        sequences = _make_alike(sequences)
        lengths = tuple(map(len, sequences))
    return sequences, lengths


def read_lengths(given: Integers, padded: Tensor, batch_first: bool) -> IndexArray:
    """One length for each sequence of `padded`, none of them longer than it."""
    if not isinstance(padded, Tensor):
        raise TypeError(f"The padded batch must be a tensor, not {type(padded).__name__}.")
    shape = padded.shape
    if len(shape) < 2:
        raise SequenceError(
            f"The padded batch has shape {list(shape)}, but needs a batch axis and a steps axis."
        )
    try:
        lengths = np.ascontiguousarray(view_integers(given, "lengths"))
    except TypeError:
        lengths = read_integers(_whole_numbers(cells_of(given)), "lengths")
    except ValueError as error:
        is_shape = isinstance(given, Tensor) and given.ndim != 1
        phrase = " The 'lengths' argument should be a 1D CPU int64 tensor, or the like." * is_shape
        raise SequenceError(f"{error}{phrase}") from None
    batch, steps = (shape[0], shape[1]) if batch_first else (shape[1], shape[0])
    check_count(len(lengths), batch, steps, batch_first)
    check_longest(lengths, steps)
    return lengths


def read_padding_value(given: Any, dtype: torch.dtype) -> float:
    """A Python number that tokens of `dtype` can hold."""
    value: float = given.item() if isinstance(given, (Tensor, np.generic)) else given
    check_padding_value(value, dtype)
    return float(value) if dtype.is_floating_point else value


def _lengths_if_alike(sequences: tuple[Tensor, ...]) -> tuple[int, ...] | None:
    # No Python loop: one would cost a third of what torch takes to pad a short sequence.
    try:
        lengths, *features = zip(*map(_SHAPE, sequences), strict=True)
        traits = [*features, tuple(map(_DTYPE, sequences))]
    except (AttributeError, ValueError):
        return None
    alike = all(trait.count(trait[0]) == len(sequences) for trait in traits)
    return lengths if alike and isinstance(sequences[0], Tensor) else None


def _make_alike(sequences: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Gives each `torch.tensor([])` the token type of the rest. Any other difference is a fault."""
    for at, sequence in enumerate(sequences):
        if not isinstance(sequence, Tensor):
            raise TypeError(f"sequences[{at}] must be a tensor, not {type(sequence).__name__}.")
        if sequence.ndim == 0:
            raise SequenceError(f"sequences[{at}] has no axes. It must have shape [steps, ...].")
    telling = [at for at, sequence in enumerate(sequences) if sequence.shape != (0,)] or [0]
    model = sequences[telling[0]]
    for at in telling:
        for trait, expected, found in (
            ("feature shape", list(model.shape[1:]), list(sequences[at].shape[1:])),
            ("dtype", model.dtype, sequences[at].dtype),
        ):
            if found != expected:
                raise SequenceError(
                    f"sequences[{telling[0]}] has {trait} {expected} but sequences[{at}] has "
                    f"{trait} {found}. The {trait} of every sequence must match."
                )
    empty = model.new_empty(0, *model.shape[1:])
    return tuple(empty if sequence.shape == (0,) else sequence for sequence in sequences)


def _whole_numbers(given: Any) -> Any:
    """`given` with each float as an integer, since `mask.sum(1)` of a float mask is common."""
    if not isinstance(given, (list, tuple, Tensor, np.ndarray)):
        return given
    if not isinstance(given, (list, tuple)):
        numbers = _floats(given)
        return given if numbers is None else _exact_integers(numbers, 0)
    items = [(item, _floats(item)) for item in given]
    return [
        item if numbers is None else _exact_integers(numbers, at)
        for at, (item, numbers) in enumerate(items)
    ]


def _floats(given: Any) -> Tensor | None:
    if isinstance(given, (float, np.floating, np.ndarray)):
        array = np.array(given)
        given = torch.from_numpy(array) if array.dtype.kind == "f" else None
    return given.detach() if isinstance(given, Tensor) and given.is_floating_point() else None


def _exact_integers(numbers: Tensor, first: int) -> Tensor:
    # From here on the dtype skips integers, so a sum may have been rounded: 257 is 256 in bfloat16.
    limit = 2 / torch.finfo(numbers.dtype).eps
    exact = (numbers == numbers.round()) & (numbers.abs() < limit)
    if not exact.all():
        at = int(exact.flatten().int().argmin())
        raise SequenceError(
            f"lengths[{first + at}] is {numbers.flatten()[at]:g} as {numbers.dtype}, which is not "
            "an exact integer. Count the lengths in an integer dtype."
        )
    return numbers.long()
