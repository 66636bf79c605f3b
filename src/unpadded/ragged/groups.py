"""Finding the sequences of a long table, which has a row for each token and an id on each row."""

from typing import Any

import numpy as np
from torch import Tensor

from unpadded.ragged.columns import NUMERIC, cells_of, columns_of, is_missing, is_table
from unpadded.ragged.offsets import IndexArray, offsets_from_lengths


def group_rows(ids: Any, rows: int) -> tuple[IndexArray, IndexArray]:
    """The rows of one id after another, in order of first appearance, and their offsets."""
    if is_table(ids):
        keys = [_first_rows(part, f"ids[{name!r}]") for name, part in columns_of(ids).items()]
        ids = list(zip(*(key.tolist() for key in keys), strict=True))
    firsts = _first_rows(ids, "ids")
    if len(firsts) != rows:
        raise ValueError(f"values has {rows} rows, but there are {len(firsts)} ids for them.")
    counts = np.bincount(firsts)
    return np.argsort(firsts, kind="stable"), offsets_from_lengths(counts[counts > 0])


def _first_rows(given: Any, name: str) -> IndexArray:
    """For each row, the first that has the same id."""
    ids = given.numpy(force=True) if isinstance(given, Tensor) else cells_of(given)
    if not isinstance(ids, (list, tuple, range, np.ndarray)):
        raise TypeError(
            f"{name} must be a list, tensor, array or column, not {type(ids).__name__}."
        )
    if isinstance(ids, np.ndarray):
        if ids.ndim != 1:
            raise ValueError(f"{name} must have one axis, but has shape {list(ids.shape)}.")
        if isinstance(ids, np.ma.MaskedArray) or ids.dtype.kind not in NUMERIC:
            return _first_rows(ids.tolist(), name)
        _refuse_missing(next(iter(np.flatnonzero(ids != ids).tolist()), None), name)
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        return firsts[inverse].astype(np.int64)
    if any(issubclass(kind, Tensor) for kind in set(map(type, ids))):  # which hash by identity
        ids = [key.item() if isinstance(key, Tensor) else key for key in ids]
    seen: dict[Any, int] = {}
    try:
        found = np.fromiter(map(seen.setdefault, ids, range(len(ids))), np.int64, len(ids))
    except TypeError as error:
        raise TypeError(f"{name} must hold numbers, strings or tuples of them: {error}.") from None
    for key, row in seen.items():
        parts = key if isinstance(key, tuple) else (key,)
        if any(is_missing(part) or part != part for part in parts):
            _refuse_missing(row, name)
    return found


def _refuse_missing(row: int | None, name: str) -> None:
    if row is not None:
        raise ValueError(
            f"{name}[{row}] is missing, so its row is in no sequence. Fill or drop it."
        )
