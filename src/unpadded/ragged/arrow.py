"""Moving tokens between the flat layout and Arrow's list columns, which store them the same way.

A list is a ragged level. Fixed-size lists around the numbers are feature axes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from unpadded.ragged.arrow_types import as_fixed_size_lists, import_pyarrow, list_size, unwrapped
from unpadded.ragged.columns import is_a, is_table
from unpadded.ragged.offsets import IndexArray, offsets_from_lengths, path_of


def to_arrow(tokens: Tensor, levels: list[IndexArray]) -> Any:
    """A `pyarrow.LargeListArray`, which shares the memory of contiguous numbers on the CPU."""
    pa = import_pyarrow()
    try:
        column = pa.array(tokens.contiguous().numpy(force=True).reshape(-1))
    except (TypeError, pa.ArrowNotImplementedError):
        raise TypeError(
            f"Arrow has no type for {tokens.dtype}. Convert the tokens first, with .to(dtype)."
        ) from None
    column = as_fixed_size_lists(column, list(tokens.shape))
    for offsets in reversed(levels):
        column = pa.LargeListArray.from_arrays(pa.array(offsets), column)
    return column


def from_arrow(column: Any) -> tuple[Tensor, list[IndexArray]]:
    """The tokens of a list column, and the offsets of each level, outermost first.

    The tokens of one chunk share Arrow's memory, which may be a read-only file: clone them before
    writing in place. Several chunks are copied, and so are booleans, which Arrow stores as bits.
    """
    pa = import_pyarrow()
    column = _as_arrow(column)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    chunks = [chunk for chunk in chunks if len(chunk)] or [pa.nulls(0, column.type)]
    pieces, lengths, first_row = [], [], 0
    for chunk in chunks:
        numbers, chunk_lengths, sizes = _read_chunk(chunk, first_row)
        # The outermost list is the steps even when its size is fixed.
        depth = 1 + max((at for at, size in enumerate(sizes) if size < 0), default=0)
        pieces.append(numbers)
        lengths.append(chunk_lengths[:depth])
        first_row += len(chunk)
    levels = [offsets_from_lengths(np.concatenate(level)) for level in zip(*lengths, strict=True)]
    numbers = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return numbers.view(int(levels[-1][-1]), *sizes[depth:]), levels


def _as_arrow(column: Any) -> Any:
    pa = import_pyarrow()
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        return column
    if is_a(column, "pandas", "Series"):
        return pa.array(column, from_pandas=False)  # or every NaN would become a null
    if hasattr(column, "__arrow_c_stream__") and not is_table(column):
        return pa.chunked_array(column)
    hint = ' Pick one column, as in table["tokens"].' if is_table(column) else ""
    raise TypeError(
        f"from_arrow takes a pyarrow Array or ChunkedArray, or a Series, not "
        f"{type(column).__name__}.{hint}"
    )


def _read_chunk(chunk: Any, first_row: int) -> tuple[Tensor, list[IndexArray], list[int]]:
    """The numbers under all the lists, and for each level its lengths and its `list_size`."""
    lengths: list[IndexArray] = []
    array, sizes = unwrapped(chunk), []
    while (size := list_size(array.type)) is not None:
        _refuse_nulls(array, lengths, first_row)
        sizes.append(size)
        lengths.append(array.value_lengths().to_numpy().astype(np.int64))
        array = unwrapped(array.flatten())  # unlike .values, this respects a slice
    types = import_pyarrow().types
    readable = (types.is_integer, types.is_floating, types.is_boolean, types.is_temporal)
    is_readable = any(test(array.type) for test in (*readable, types.is_null))
    if not sizes or not is_readable or types.is_interval(array.type):
        advice = ""
        if sizes and types.is_decimal(array.type):
            advice = " Cast the decimals to float64 or to an integer type."
        elif types.is_struct(array.type):
            advice = " For a Ragged of each field, use unpadded.data.collate."
        raise TypeError(
            "from_arrow takes a column of lists of numbers, but this one has type "
            f"{chunk.type}.{advice}"
        )
    _refuse_nulls(array, lengths, first_row)
    return _read_numbers(array), lengths, sizes


def _read_numbers(array: Any) -> Tensor:
    pa = import_pyarrow()
    if pa.types.is_null(array.type):  # what Arrow infers when every list is empty
        return torch.empty(0)
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32()).cast("int64")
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
