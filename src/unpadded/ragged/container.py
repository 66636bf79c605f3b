"""The `Ragged` container."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import EllipsisType
from typing import Any, SupportsIndex, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from unpadded._torch import assume, is_functional
from unpadded._tracing import is_graphing, one_node
from unpadded.ragged import arrow, interop, packing, saving, traced
from unpadded.ragged.arrays import Array
from unpadded.ragged.callers import is_lightning, package_of
from unpadded.ragged.columns import cells_of, is_table, matrix_of, plain
from unpadded.ragged.flat import Flat
from unpadded.ragged.groups import group_rows
from unpadded.ragged.lists import flatten_lists, read_array
from unpadded.ragged.masks import unmask
from unpadded.ragged.methods import TensorMethods
from unpadded.ragged.offsets import (
    IndexArray,
    Integers,
    check_offsets,
    checked_copy,
    equal_offsets,
    offsets_from_lengths,
    offsets_tensor,
    read_integers,
)
from unpadded.ragged.ops import steps as along_steps
from unpadded.ragged.padding import (
    Side,
    batch_major,
    check_side,
    pad,
    pad_in_graph,
    unpad,
    unpad_in_graph,
)
from unpadded.ragged.subscripts import is_subscripting


@dataclass(frozen=True, eq=False, repr=False)
class Ragged(TensorMethods):
    """A `[batch, steps*, ...]` tensor whose padding is absent.

    >>> words = Ragged.from_list([[7, 8, 9], [], [4]])
    >>> words
    Ragged(shape=(3, None), lengths=[3, 0, 1], values=tensor([7, 8, 9, 4]))
    >>> words[2]
    tensor([4])

    Sequence `i` is `values[offsets[i]:offsets[i + 1]]`. Sequences keep the caller's order and may
    be empty. `values` is a tensor of tokens, or another `Ragged`, which adds a level:
    `[document, sentence*, word*, ...]`. It is not copied. `offsets` is, and the copy is an int64
    tensor on the CPU wherever the tokens are.

    Operators, torch functions and modules give for each sequence what they would give on it alone,
    as a dense `[1, steps, ...]` tensor.
    """

    values: Tensor | Ragged
    offsets: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "offsets", _own_offsets(self.offsets, self.values))

    def __getstate__(self) -> dict[str, Any]:
        return saving.write_state(self.values, checked_offsets(self))

    def __setstate__(self, state: object) -> None:
        # Unpickling bypasses __init__, and a file may hold anything.
        values, offsets = saving.read_state(state)
        self.__dict__.update(values=values, offsets=offsets)
        self.__post_init__()

    @staticmethod
    def from_list(nested: Sequence[Any]) -> Ragged:
        """Copies a list of sequences, each a tensor, an array, a list, a column or a `Ragged`.

        >>> Ragged.from_list([torch.zeros(4, 8), torch.zeros(2, 8)]).shape
        (2, None, 8)
        >>> Ragged.from_list([[[1, 2], [3]], []]).shape
        (2, None, None)

        Every inner list is a ragged level, and so is the first axis of a tensor or an array.
        Feature axes come only from their other axes.
        """
        tokens, levels = flatten_lists(nested)
        return _nest(tokens, [offsets_from_lengths(np.array(level, np.int64)) for level in levels])

    @staticmethod
    @one_node
    def from_lengths(values: Tensor | Ragged | Array, lengths: Integers) -> Ragged:
        """Cuts `values` into consecutive sequences of the given lengths.

        >>> Ragged.from_lengths(torch.arange(4), [3, 0, 1]).tolist()
        [[0, 1, 2], [], [3]]
        """
        tokens = values if isinstance(values, Tensor) else _read_values(values, "values")
        if is_graphing():
            return Ragged(tokens, traced.offsets_of(traced.read(lengths, "lengths")))
        return unchecked(tokens, offsets_tensor(lengths, _checked_length(tokens)))

    @staticmethod
    def from_offsets(values: Tensor | Ragged | Array, offsets: Integers) -> Ragged:
        """Cuts `values` at `offsets`, which run from 0 to `len(values)` and never decrease.

        >>> Ragged.from_offsets(torch.arange(4), [0, 3, 3, 4]).tolist()
        [[0, 1, 2], [], [3]]
        """
        tokens = values if isinstance(values, Tensor) else _read_values(values, "values")
        return unchecked(tokens, _own_offsets(offsets, tokens))

    @staticmethod
    def from_groups(values: Any, ids: Any) -> Ragged:
        """Copies a long table: one sequence for each id, in order of first appearance.

        >>> Ragged.from_groups(torch.arange(5), ["b", "a", "b", "c", "a"]).tolist()
        [[0, 2], [1, 4], [3]]

        The rows of an id keep their order, and need not be adjacent.

        Args:
            values: A row for each id: a tensor, an array, a list, a `Ragged`, a column, or a table
                whose columns become the features.
            ids: Numbers, strings or tuples, in a list, tensor, array or column. In a table, all
                the columns together are the id. A missing one is an error.
        """
        values = cells_of(values)
        if isinstance(values, (list, tuple, range)):
            values = _read_cells(values, "values")
        values = _read_values(values, "values")
        order, offsets = group_rows(ids, _checked_length(values))
        flat = values._flat() if isinstance(values, Ragged) else Flat(values)
        return _ragged(flat.take(order).under(offsets))

    @staticmethod
    @one_node
    def from_padded(
        padded: Tensor | Array,
        lengths: Integers | Ragged | None = None,
        *,
        batch_first: bool = True,
        padding_side: Side = "right",
    ) -> Ragged:
        """Takes the real tokens of a `[batch, steps, ...]` tensor.

        >>> Ragged.from_padded(torch.tensor([[1, 2], [3, 0]]), [2, 1]).tolist()
        [[1, 2], [3]]

        Without `lengths`, every step is real. For several levels, `lengths` is itself ragged: a
        `[document, sentence*]` of word counts unpads a `[document, sentence, word, ...]` tensor.
        """
        check_side(padding_side)
        padded = cast(Tensor, _read_values(padded, "padded"))
        if is_graphing():
            counts = lengths._flat() if isinstance(lengths, Ragged) else lengths
            return _ragged(unpad_in_graph(padded, counts, batch_first, padding_side))
        if lengths is None:
            padded = batch_major(padded, 1, batch_first)
            return _nest(padded.flatten(0, 1), [equal_offsets(len(padded), padded.shape[1])])
        levels = []
        if isinstance(lengths, Ragged):
            levels, lengths = lengths._flat().offsets, lengths.flat_values
        levels.append(offsets_from_lengths(read_integers(lengths, "lengths")))
        return _nest(unpad(padded, levels, batch_first, padding_side), levels)

    @staticmethod
    @one_node
    def from_mask(
        padded: Tensor | Array, mask: Tensor | Array, *, batch_first: bool = True
    ) -> Ragged:
        """Takes the tokens of `padded` at which the `[batch, steps]` mask is true or 1.

        >>> ids = torch.tensor([[1, 0, 2], [0, 0, 3]])
        >>> Ragged.from_mask(ids, ids != 0).tolist()
        [[1, 2], [3]]

        Each further axis of the mask is a further level, without its empty sequences.
        """
        tokens, real = _read_values(padded, "padded"), _read_values(mask, "mask")
        return _ragged(unmask(tokens, real, batch_first))

    @staticmethod
    def from_packed(packed: PackedSequence) -> Ragged:
        """The sequences of a `PackedSequence`, in the order that they had before packing."""
        tokens, offsets = packing.unpack(packed)
        return _nest(tokens, [offsets])

    @staticmethod
    def from_nested(nested: Tensor) -> Ragged:
        """The sequences of a jagged nested tensor."""
        tokens, offsets = interop.from_jagged(nested)
        return _nest(tokens, [offsets])

    @staticmethod
    def from_arrow(column: Any) -> Ragged:
        """An Arrow list column: a list is a level, and a fixed-size list a feature axis.

        A pandas or polars `Series` will do too. Times become int64 counts of the column's own unit.
        """
        return _nest(*arrow.from_arrow(column))

    @property
    def flat_values(self) -> Tensor:
        """The tokens under all the levels, as `[tokens, ...]`."""
        return self.values.flat_values if isinstance(self.values, Ragged) else self.values

    @property
    def lengths(self) -> Tensor:
        """The length of each outermost sequence, as an int64 tensor on the CPU."""
        return self.offsets.diff()

    @property
    def depth(self) -> int:
        """The number of ragged levels."""
        return self.values.depth + 1 if isinstance(self.values, Ragged) else 1

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with `None` for a ragged one."""
        return (sequences_in(self), None, *self.values.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def grad(self) -> Ragged | None:
        """The gradient of the tokens, with the same levels."""
        grad = self.flat_values.grad
        return None if grad is None else self.with_flat_values(grad)

    def dim(self) -> int:
        """The number of axes: the batch, the ragged levels and the features."""
        return self.values.dim() + 1

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    @overload
    def __getitem__(self, index: slice | Ragged) -> Ragged: ...
    @overload
    def __getitem__(self, index: SupportsIndex | Sequence[Any] | Array | EllipsisType) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """Indexes each sequence by its own length. `r[i]` and `r[i:j]` are views of the tokens.

        >>> words = Ragged.from_list([[1, 2, 3], [4]])
        >>> words[:, 1:].tolist(), words[[1, 0]].tolist(), words[words != 2].tolist()
        ([[2, 3], []], [[4], [1, 2, 3]], [[1, 3], [4]])
        """
        # The commonest index skips the general path, which takes several times as long.
        is_row = type(index) is int and not is_graphing() and 0 <= index < len(self)
        is_row = is_row and not is_functional(self.offsets)
        if is_row and isinstance(self.values, Tensor):
            start, stop = self.offsets[index : index + 2].tolist()
            if 0 <= start <= stop <= self.values.shape[0]:
                return self.values[start:stop]
        return self.__torch_function__(Tensor.__getitem__, (), (self, index))

    def __iter__(self) -> Iterator[Tensor | Ragged]:
        caller = sys._getframe().f_back
        if is_lightning(caller, "extract_batch_size"):  # which takes the first tensor's length
            return iter((self.lengths,))
        if package_of(caller) == "torchinfo":
            raise TypeError(
                "torchinfo needs a size for every axis, which a Ragged lacks. Give it "
                "r.to_padded(), or leave out the input to count the parameters alone."
            )
        return iter((self,) if is_subscripting(caller) else self.unbind())

    def unbind(self, dim: int = 0) -> tuple[Tensor | Ragged, ...]:
        """Every outermost sequence, or every slice of a feature axis, as views of the tokens."""
        return tuple(self.__torch_function__(Tensor.unbind, (), (self, dim)))

    @one_node
    def first(self, *, level: int = -1, default: float | Tensor | None = None) -> Any:
        """The first step of each sequence of `level`, by default the innermost. See `last`."""
        return self._from_flat(along_steps.end(self._flat(), 0, level, default))

    @one_node
    def last(self, *, level: int = -1, default: float | Tensor | None = None) -> Any:
        """The last step of each sequence of `level`, by default the innermost.

        >>> Ragged.from_list([[1, 2], [], [3]]).last(default=0)
        tensor([2, 0, 3])

        An empty sequence is an error without `default`: a number, one token, or a row for each
        innermost sequence.
        """
        return self._from_flat(along_steps.end(self._flat(), -1, level, default))

    def chunks(self, steps: int, *, level: int = -1) -> tuple[Ragged, ...]:
        """Cuts every sequence of `level` into pieces of `steps`. A finished one stays, empty.

        >>> [chunk.tolist() for chunk in Ragged.from_list([[1, 2, 3], [4]]).chunks(2)]
        [[[1, 2], [4]], [[3], []]]
        """
        return tuple(map(_ragged, along_steps.chunks(self._flat(), steps, level)))

    def tolist(self) -> list[Any]:
        """The sequences as nested lists of Python numbers."""
        items = self.values.tolist()
        return [items[start:stop] for start, stop in pairwise(checked_offsets(self).tolist())]

    @one_node
    def to_padded(
        self,
        padding_value: float = 0,
        *,
        batch_first: bool = True,
        total_length: int | None = None,
        padding_side: Side = "right",
    ) -> Tensor:
        """A dense tensor in which every ragged axis is padded to its longest sequence.

        >>> Ragged.from_list([[1, 2], [3]]).to_padded(-1).tolist()
        [[1, 2], [3, -1]]

        `total_length` sets the size of the outermost ragged axis, and `batch_first=False` puts
        that axis before the batch.
        """
        check_side(padding_side)
        flat, options = self._flat(), (padding_value, batch_first, total_length, padding_side)
        if is_graphing():
            return pad_in_graph(flat.tokens, flat.levels, *options)
        return pad(flat.tokens, flat.offsets, *options)

    @one_node
    def mask(
        self,
        *,
        batch_first: bool = True,
        total_length: int | None = None,
        padding_side: Side = "right",
    ) -> Tensor:
        """True where `to_padded`, given the same options, has a real token. It has no features."""
        tokens = self.flat_values
        real = self.with_flat_values(tokens.new_ones(tokens.shape[0], dtype=torch.bool))
        return real.to_padded(
            False, batch_first=batch_first, total_length=total_length, padding_side=padding_side
        )

    def to_packed(self) -> PackedSequence:
        """A `PackedSequence`, which has one level and no empty sequence."""
        return packing.pack(_one_level(self, "to_packed"), checked_offsets(self))

    def to_nested(self) -> Tensor:
        """A jagged nested tensor, which has one level. It shares the tokens."""
        return interop.to_jagged(_one_level(self, "to_nested"), checked_offsets(self))

    def to_arrow(self) -> Any:
        """An Arrow array with a list for each level and a fixed-size list for each feature axis."""
        return arrow.to_arrow(self.flat_values, self._flat().offsets)

    def numpy(self, *, force: bool = False) -> tuple[Array, ...]:
        """The tokens, as `Tensor.numpy` shares them, and then each level's offsets."""
        return (self.flat_values.numpy(force=force), *self._flat().offsets)

    def with_flat_values(self, tokens: Tensor) -> Ragged:
        """The same levels around other tokens, of any dtype and feature shape.

        >>> words = Ragged.from_list([[1, 2], [3]])
        >>> words.with_flat_values(words.flat_values * 10).tolist()
        [[10, 20], [30]]

        The result shares this one's `offsets` tensors.
        """
        if isinstance(self.values, Ragged):
            return unchecked(self.values.with_flat_values(tokens), self.offsets)
        if not isinstance(tokens, Tensor):
            raise TypeError(f"with_flat_values takes a tensor, not {type(tokens).__name__}.")
        if is_graphing():
            assume(tokens.shape[0] == self.values.shape[0])
        elif tokens.shape[:1] != self.values.shape[:1]:
            raise ValueError(
                f"This Ragged has {len(self.values)} tokens, but the new ones have shape "
                f"{list(tokens.shape)}. The first axis must count the same tokens."
            )
        return unchecked(tokens, self.offsets)

    def _flat(self) -> Flat:
        values, levels = self.values, [self.offsets]
        while isinstance(values, Ragged):
            levels.append(values.offsets)
            values = values.values
        return Flat(values, tuple(levels))

    @staticmethod
    def _from_flat(flat: Flat) -> Tensor | Ragged:
        return _ragged(flat) if flat.levels else flat.tokens

    def __repr__(self) -> str:
        lengths = self.lengths.tolist()
        shown = lengths if len(lengths) <= 12 else [*lengths[:6], "...", *lengths[-3:]]
        head = f"lengths=[{', '.join(map(str, shown))}]"
        if isinstance(self.flat_values, Tensor):  # tree_map may have put anything there
            head = f"shape={self.shape}, {head}"
        values = repr(self.values)
        if "\n" in values or isinstance(self.values, Ragged):
            return f"Ragged({head}, values=\n{textwrap.indent(values, '  ')})"
        return f"Ragged({head}, values={values})"


def _assign(ragged: Ragged, name: str, value: Any) -> None:
    """Lightning casts a batch by assigning to each field of its own copy. As with `tree_map`, only
    the tokens change.
    """
    if not is_lightning(sys._getframe(1), "apply_to_collection"):
        _assign_to_frozen(ragged, name, value)
    elif name == "values":
        check_offsets(checked_offsets(ragged), _checked_length(value))
        object.__setattr__(ragged, name, value)


_assign_to_frozen = Ragged.__setattr__
Ragged.__setattr__ = _assign  # type: ignore[assignment]  # a frozen dataclass may not define it
# Saved files name the class by its public path, which outlives any move of this file.
Ragged.__module__ = "unpadded"
torch.serialization.add_safe_globals([Ragged])


def sequences_in(ragged: Ragged) -> int:
    """Unlike `len`, this leaves a size of a graph symbolic."""
    return ragged.offsets.shape[0] - 1


def checked_offsets(ragged: Ragged) -> IndexArray:
    """A private copy of the outermost offsets, validated again.

    A tensor can be edited in place at any time, and native code reads memory by these numbers.
    """
    offsets, values = ragged.offsets, ragged.values
    if offsets.dtype is not torch.int64 or offsets.ndim != 1 or not offsets.is_cpu:
        raise ValueError(
            "offsets must be an int64 tensor with one axis on the CPU, but has become "
            f"{offsets.dtype} of shape {list(offsets.shape)} on {offsets.device}."
        )
    return checked_copy(offsets, _checked_length(values))


@one_node
def _own_offsets(given: Integers, values: Tensor | Ragged) -> Tensor:
    if isinstance(given, torch.fx.Proxy):  # of all errors, dynamo takes this one for a graph break
        raise NotImplementedError("This torch function cannot be traced on a Ragged.")
    if is_graphing():
        return traced.checked_offsets(traced.read(given, "offsets"), _checked_length(values))
    check_offsets(offsets := read_integers(given, "offsets"), _checked_length(values))
    return torch.from_numpy(offsets)


def _read_values(given: Any, name: str) -> Any:
    """An array, a column or a table as tokens. Anything else is left for the caller to check."""
    if isinstance(given, (Tensor, Ragged)):
        return given
    values = plain(given)
    if is_table(values):
        values = matrix_of(values)
    if isinstance(values, np.ndarray):
        return read_array(values, name)
    return given if values is given else _read_cells(values, name)


def _read_cells(cells: Sequence[Any], name: str) -> Tensor | Ragged:
    try:
        return Ragged.from_list([cells]).values
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("nested[0]", name),)
        raise


def _checked_length(values: object) -> int:
    """`len(values)`, if they are something that offsets can cut."""
    if isinstance(values, Ragged):
        return sequences_in(values)
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor or a Ragged, not {type(values).__name__}.")
    if values.is_nested or values.layout is not torch.strided:
        raise TypeError("values must be a dense tensor, not a sparse or nested one.")
    shape = values.shape
    if not shape:
        raise ValueError("values has no axes. It must have shape [tokens, ...].")
    return shape[0]


def _one_level(ragged: Ragged, method: str) -> Tensor:
    if isinstance(ragged.values, Ragged):
        raise ValueError(
            f"{method} takes one ragged level, but this Ragged has {ragged.depth}. Drop the outer "
            "level with r.values, or merge two with r.flatten(1, 2)."
        )
    return ragged.values


def unchecked(values: Tensor | Ragged, offsets: Tensor) -> Ragged:
    """A Ragged of parts that are known to agree, without the constructor's checks and copy."""
    ragged = object.__new__(Ragged)
    object.__setattr__(ragged, "values", values)
    object.__setattr__(ragged, "offsets", offsets)
    return ragged


def _nest(tokens: Tensor, levels: list[IndexArray]) -> Ragged:
    values = _nest(tokens, levels[1:]) if len(levels) > 1 else tokens
    return unchecked(values, torch.from_numpy(levels[0]))


def _ragged(flat: Flat) -> Ragged:
    return unchecked(Ragged._from_flat(flat.below(1)), flat.levels[0])
