"""The tensors that a program is fed and that it hands back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from unpadded.fluid.dtypes import as_dtype
from unpadded.fluid.places import Place, device_of
from unpadded.fluid.values import Value, levels_of, nest, rows_of
from unpadded.ragged.arrays import from_array

Levels = Sequence[Sequence[int]]


class LoDTensor:
    """Rows, and the levels of offsets that cut them into sequences.

    >>> words = create_lod_tensor(np.arange(3).reshape(3, 1), [[2, 1]], CPUPlace())
    >>> words.lod(), words.value.tolist()
    ([[0, 2, 3]], [[[0], [1]], [[2]]])

    The rows and the levels may be set in either order, and must agree by the time they are used.
    """

    def __init__(self, value: Value | None = None) -> None:
        self._value = value
        self._rows = None if value is None else rows_of(value)
        self._lod: list[list[int]] | None = [] if value is None else None

    @property
    def value(self) -> Value:
        """The tensor, or with LoD the `Ragged`, that shares this one's memory."""
        if self._value is None:
            self._value = nest(self._checked_rows(), self.lod())
        return self._value

    @property
    def is_set(self) -> bool:
        return self._rows is not None

    def hold(self, value: Value) -> None:
        """Takes a tensor or a `Ragged` as it is, with no copy."""
        self._value, self._rows, self._lod = value, rows_of(value), None

    def set(self, array: ArrayLike, place: Place) -> None:
        """Copies in the rows."""
        rows = from_numpy(np.array(array, order="C")).to(device_of(place))
        self._lod, self._rows, self._value = self.lod(), rows, None

    def lod(self) -> list[list[int]]:
        if self._lod is None:
            return [level.offsets.tolist() for level in levels_of(self.value)]
        return [list(offsets) for offsets in self._lod]

    def set_lod(self, lod: Levels) -> None:
        self._lod, self._value = [np.asarray(offsets).tolist() for offsets in lod], None

    def recursive_sequence_lengths(self) -> list[list[int]]:
        return [[stop - start for start, stop in pairwise(offsets)] for offsets in self.lod()]

    def set_recursive_sequence_lengths(self, recursive_sequence_lengths: Levels) -> None:
        self.set_lod([[0, *accumulate(lengths)] for lengths in recursive_sequence_lengths])

    def has_valid_recursive_sequence_lengths(self) -> bool:
        try:
            return self.value is not None
        except ValueError:
            return False

    def shape(self) -> list[int]:
        return [] if self._rows is None else list(self._rows.shape)

    def _get_float_element(self, index: int) -> float:
        """Private in Paddle too, but its own models call it."""
        return float(self._checked_rows().flatten()[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self._checked_rows().numpy(force=True)
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __repr__(self) -> str:
        return f"LoDTensor(lod={self.lod()}, data={self._rows})"

    def _checked_rows(self) -> Tensor:
        if self._rows is None:
            raise ValueError("This LoDTensor has no rows yet. Give it some with set(array, place).")
        return self._rows


def create_lod_tensor(data: Any, recursive_seq_lens: Levels, place: Place) -> LoDTensor:
    """Copies an array, a `LoDTensor` or a list of sequences, and gives it these lengths."""
    if isinstance(data, list):
        lengths = [len(sequence) for sequence in data]
        if [lengths] != [list(level) for level in recursive_seq_lens[-1:]]:
            raise ValueError(
                f"The sequences have lengths {lengths}, but recursive_seq_lens is "
                f"{recursive_seq_lens}. Its last level must list the same lengths."
            )
        data = np.array([token for sequence in data for token in sequence])[..., None]
    elif not isinstance(data, (np.ndarray, LoDTensor)):
        raise TypeError(f"data must be an array, a list or a LoDTensor, not {type(data).__name__}.")
    tensor = LoDTensor()
    tensor.set(data, place)
    tensor.set_recursive_sequence_lengths(recursive_seq_lens)
    try:
        return LoDTensor(tensor.value)
    except ValueError as error:
        raise ValueError(
            f"The lengths {recursive_seq_lens} do not fit data of shape {tensor.shape()}: {error}"
        ) from None


def create_random_int_lodtensor(
    recursive_seq_lens: Levels, base_shape: Sequence[int], place: Place, low: int, high: int
) -> LoDTensor:
    """Uniform int64 tokens of `base_shape`, from `low` to `high` inclusive."""
    shape = (sum(recursive_seq_lens[-1]), *base_shape)
    data = np.random.randint(low, high + 1, shape, np.int64)
    return create_lod_tensor(data, recursive_seq_lens, place)


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A tensor that shares the array's memory, if torch can."""
    as_dtype(array.dtype)
    return from_array(np.asarray(array, order="C"))
