"""Bringing what a table hands over for one field to lists, arrays, dicts and numbers."""

from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor

from unpadded.ragged.columns import columns_of, is_a, is_table, plain
from unpadded.ragged.lists import MAX_LEVELS

_FINAL = {int, float, bool, str, dict, tuple, Tensor, type(None)}


def read_samples(samples: Any) -> Any:
    """A list of samples, from one, or from a whole table or column of lists."""
    samples = plain(samples)
    if is_table(samples):
        columns = {name: read_samples(column) for name, column in columns_of(samples).items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(samples, (list, tuple)) and _are_rows(samples):
        return [dict(row.items()) for row in samples]
    return samples


def read_cells(cells: list[Any], depth: int = 0) -> list[Any]:
    """`cells` holds the items of one level, in all the samples. Plain ones come back uncopied."""
    types = set(map(type, cells))
    types = {kind for kind in types - _FINAL if not issubclass(kind, (np.number, np.bool_))}
    if not types or depth > MAX_LEVELS:
        return cells
    if types != {list}:
        cells = list(map(_read_cell, cells))
    lists = [cell for cell in cells if isinstance(cell, list)]
    if any(lists) and len(lists) < len(cells):
        # Hugging Face stacks the inner lists of a sample whenever their lengths happen to agree.
        cells = [list(cell) if _has_axes(cell) else cell for cell in cells]
        lists = [cell for cell in cells if isinstance(cell, list)]
    inner = list(chain.from_iterable(lists))
    if (read := read_cells(inner, depth + 1)) is inner:
        return cells
    rest = iter(read)
    return [list(islice(rest, len(cell))) if isinstance(cell, list) else cell for cell in cells]


def _are_rows(samples: Any) -> bool:
    """Whether each is a `frame.iloc[i]`: a series of mixed types, under the same column names."""
    if not samples or not all(is_a(sample, "pandas", "Series") for sample in samples):
        return False
    names = samples[0].index
    are_names = len(names) > 0 and names.is_unique and all(isinstance(n, str) for n in names)
    return are_names and all(s.dtype.kind == "O" and s.index.equals(names) for s in samples)


def _read_cell(cell: Any) -> Any:
    if isinstance(cell, (Mapping, Tensor)):
        return cell
    cell = plain(cell)
    return columns_of(cell) if is_table(cell) else cell


def _has_axes(cell: Any) -> bool:
    return isinstance(cell, (np.ndarray, Tensor)) and cell.ndim > 0
