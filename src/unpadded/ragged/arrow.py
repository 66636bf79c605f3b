"""Moving tokens between the flat layout and Arrow's list columns, which store them the same way.

A list is a ragged level. Fixed-size lists around the numbers are feature axes.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from unpadded.ragged.offsets import IndexArray, offsets_from_lengths, path_of


def to_arrow(tokens: Tensor, levels: list[IndexArray]) -> Any:
    """A `pyarrow.LargeListArray`, which shares the memory of contiguous numbers on the CPU."""
    pa = _import_pyarrow()
    try:
        column = pa.array(tokens.contiguous().numpy(force=True).reshape(-1))
    except (TypeError, pa.ArrowNotImplementedError):
        raise TypeError(
            f"Arrow has no type for {tokens.dtype}. Convert the tokens first, with .to(dtype)."
        ) from None
    for axis in reversed(range(1, tokens.dim())):
        kind = pa.list_(column.type, tokens.shape[axis])
        column = pa.Array.from_buffers(kind, prod(tokens.shape[:axis]), [None], children=[column])
    for offsets in reversed(levels):
        column = pa.LargeListArray.from_arrays(pa.array(offsets), column)
    return column


def from_arrow(column: Any) -> tuple[Tensor, list[IndexArray]]:
    """The tokens of a list column, and the offsets of each level, outermost first.

    The tokens of one chunk share Arrow's memory, which may be a read-only file: clone them before
    writing in place. Several chunks are copied, and so are booleans, which Arrow stores as bits.
    """
    pa = _import_pyarrow()
    if not isinstance(column, (pa.Array, pa.ChunkedArray)):
        is_table = isinstance(column, (pa.Table, pa.RecordBatch))
        hint = ' Pick one column, as in table["tokens"].' if is_table else ""
        raise TypeError(
            f"from_arrow takes a pyarrow Array or ChunkedArray, not {type(column).__name__}.{hint}"
        )
    depth, features = _read_type(column.type)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    chunks = [chunk for chunk in chunks if len(chunk)] or [pa.array([], column.type)]
    pieces, lengths, first_row = [], [], 0
    for chunk in chunks:
        numbers, chunk_lengths = _read_chunk(chunk, depth + len(features), first_row)
        pieces.append(numbers)
        lengths.append(chunk_lengths[:depth])
        first_row += len(chunk)
    levels = [offsets_from_lengths(np.concatenate(level)) for level in zip(*lengths, strict=True)]
    numbers = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return numbers.view(int(levels[-1][-1]), *features), levels


def _import_pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(
            "Converting to or from Arrow needs pyarrow: pip install pyarrow"
        ) from error
    return pyarrow


def _read_type(column_type: Any) -> tuple[int, list[int]]:
    """The number of ragged levels, and the feature shape."""
    pa = _import_pyarrow()
    ragged = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
    sizes, kind = [], column_type
    while isinstance(kind, (*ragged, pa.FixedSizeListType)) and not pa.types.is_map(kind):
        sizes.append(-1 if isinstance(kind, ragged) else kind.list_size)
        kind = kind.value_type
    readable = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    if not sizes or not any(test(kind) for test in readable):
        raise TypeError(
            f"from_arrow takes a column of lists of numbers, but this one has type {column_type}."
        )
    # The outermost list is the steps even when its size is fixed.
    depth = 1 + max((at for at, size in enumerate(sizes) if size < 0), default=0)
    return depth, sizes[depth:]


def _read_chunk(array: Any, axes: int, first_row: int) -> tuple[Tensor, list[IndexArray]]:
    """The numbers under `axes` levels of lists, and the lengths of the lists of each level."""
    lengths: list[IndexArray] = []
    for _ in range(axes):
        _refuse_nulls(array, lengths, first_row)
        lengths.append(array.value_lengths().to_numpy().astype(np.int64))
        array = array.flatten()  # unlike .values, this respects a slice
    _refuse_nulls(array, lengths, first_row)
    return _read_numbers(array), lengths


def _read_numbers(array: Any) -> Tensor:
    pa = _import_pyarrow()
    if pa.types.is_null(array.type):  # what Arrow infers when every list is empty
        return torch.empty(0)
    if pa.types.is_boolean(array.type) or len(array) == 0:
        return torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
    return from_dlpack(array)


def _refuse_nulls(array: Any, above: list[IndexArray], first_row: int) -> None:
    if array.null_count == 0:
        return
    index = array.is_null().index(True).as_py()
    path = path_of(index, list(map(offsets_from_lengths, above)), first_row)
    raise ValueError(
        f"column{path} is null, and a Ragged has no missing values. "
        "Fill or drop the nulls first. An empty list is fine."
    )
