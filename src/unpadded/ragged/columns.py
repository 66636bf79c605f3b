"""Reading the columns, cells and tables of pandas, polars and Arrow, without importing them.

Rows are read by position, whatever the index. Each library would turn a missing integer into NaN,
and all its neighbours into floats, so a column that lacks a value is read as a list with `None`.
"""

import datetime
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from unpadded.ragged.arrays import Array
from unpadded.ragged.arrow_types import import_pyarrow, list_size, unwrapped

NUMERIC = "biufcmM"  # the kinds of dtype that can be tokens, times among them
_PANDAS_ARRAY = ("pandas.api.extensions", "ExtensionArray")


def is_a(value: object, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def is_table(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    is_frame = is_a(value, "pandas", "DataFrame") or is_a(value, "polars", "DataFrame")
    return is_frame or is_a(value, "pyarrow", "Table", "RecordBatch")


def columns_of(table: Any) -> dict[Any, Any]:
    if isinstance(table, np.ndarray):
        return {name: table[name] for name in table.dtype.names or ()}
    is_arrow = is_a(table, "pyarrow", "Table", "RecordBatch")
    names = list(table.column_names if is_arrow else table.columns)
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The table has more than one column named {twice[0]!r}. Rename them.")
    return {name: table[name] for name in names}


def plain(value: Any) -> Any:
    """A column as an array of numbers or times if it is one, or else as a list of its cells.

    A cell that holds one value becomes that value. Anything else is returned as it is.
    """
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind == "O" else value
    if isinstance(value, np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if is_a(value, "pandas", "Series", "Index") or is_a(value, *_PANDAS_ARRAY):
        return _from_pandas(value)
    if is_a(value, "pandas", "Timestamp", "Timedelta"):
        return value.to_numpy()
    if is_a(value, "polars", "Series"):
        return _from_polars(value)
    if is_a(value, "pyarrow", "ChunkedArray"):
        return _from_arrow(value.combine_chunks() if value.num_chunks != 1 else value.chunk(0))
    if is_a(value, "pyarrow", "Array"):
        return _from_arrow(value)
    if is_a(value, "pyarrow", "Scalar"):
        return _from_arrow_scalar(value)
    return value


def cells_of(column: Any) -> Any:
    """`plain`, where a column is expected: any other sequence, a lazy one too, becomes a list."""
    column = plain(column)
    is_other = isinstance(column, Sequence) and not isinstance(column, (list, tuple, range))
    return list(column) if is_other and not isinstance(column, (str, bytes)) else column


def matrix_of(table: Any) -> Array:
    """A table of numbers as `[rows, columns]`."""
    columns = {}
    for name, column in columns_of(table).items():
        cells = plain(column)
        if isinstance(cells, list) and (at := first_missing(cells)) is not None:
            raise ValueError(f"Row {at} of the column {name!r} is missing. Fill or drop it first.")
        if not (isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biufc"):
            raise TypeError(
                f"The column {name!r} does not hold plain numbers, so it cannot be a feature. "
                "Leave it out, or cast it."
            )
        columns[name] = cells
    if not columns:
        raise ValueError("The table has no columns.")
    matrix: Array = np.stack(list(columns.values()), axis=1)
    for (name, cells), cast in zip(columns.items(), matrix.T, strict=True):
        if cells.dtype.kind in "iu" and not np.array_equal(cast.astype(cells.dtype), cells):
            raise ValueError(
                f"The integers of the column {name!r} would be rounded to the {matrix.dtype} of "
                "the others. Read that column by itself."
            )
    return matrix


def cast_for(cell: object) -> str | None:
    """What to do about a value that stands for a number, though only its owner knows for which."""
    if isinstance(cell, (datetime.date, datetime.time, datetime.timedelta)):
        return "It has no unit. Cast the column to int64, or read it as NumPy or Arrow."
    if isinstance(cell, Decimal) or is_a(cell, "pandas", "Period", "Interval"):
        return "Cast the column to float64 or to an integer type."
    return None


def is_missing(cell: object) -> bool:
    pandas = sys.modules.get("pandas")
    return cell is None or (pandas is not None and (cell is pandas.NA or cell is pandas.NaT))


def first_missing(cells: Sequence[Any]) -> int | None:
    return next((at for at, cell in enumerate(cells) if is_missing(cell)), None)


def _from_pandas(column: Any) -> Any:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return plain(np.asarray(column))
    array = getattr(column, "array", column)
    if is_a(dtype, "pandas", "ArrowDtype"):
        return plain(array.__arrow_array__())
    if is_a(dtype, "pandas", "DatetimeTZDtype"):
        return np.asarray(array, dtype.base)  # UTC, in the same unit
    if (missing := array.isna()).any():
        return [None if lacks else cell for cell, lacks in zip(array, missing, strict=True)]
    return plain(np.asarray(array, getattr(dtype, "numpy_dtype", None)))


def _from_polars(series: Any) -> Any:
    dtype, polars = series.dtype, sys.modules["polars"]
    if series.null_count() or dtype == polars.Null:
        return list(series)
    if dtype == polars.Struct:
        return series.struct.unnest()
    if dtype == polars.Array:
        numbers = _from_polars(series.explode().head(len(series) * dtype.size))
        if isinstance(numbers, np.ndarray):
            return numbers.reshape(len(series), dtype.size, *numbers.shape[1:])
    return list(series) if dtype.is_nested() or dtype.is_decimal() else plain(series.to_numpy())


def _from_arrow(array: Any) -> Any:
    pa, array = import_pyarrow(), unwrapped(array)
    kind, types = array.type, pa.types
    if (size := list_size(kind)) is not None:
        numbers = _from_arrow(array.flatten()) if size >= 0 and not array.null_count else None
        if isinstance(numbers, np.ndarray):
            return numbers.reshape(len(array), size, *numbers.shape[1:])
        return [cell.values for cell in array]
    if types.is_struct(kind) and not array.null_count:
        return pa.Table.from_struct_array(array)
    is_time = types.is_timestamp(kind) or types.is_duration(kind) or types.is_date(kind)
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if array.null_count or not (is_time or is_number):
        return array.to_pylist()
    return array.to_numpy(zero_copy_only=False)


def _from_arrow_scalar(cell: Any) -> Any:
    pa = import_pyarrow()
    if not cell.is_valid:
        return None
    if list_size(cell.type) is not None:
        return _from_arrow(cell.values)
    if pa.types.is_struct(cell.type):
        return dict(cell)
    if isinstance(cell.type, pa.BaseExtensionType):
        return plain(_from_arrow(cell.type.wrap_array(pa.repeat(cell.value, 1)))[0])
    return _from_arrow(pa.repeat(cell, 1))[0]
