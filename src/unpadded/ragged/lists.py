"""Reading nested Python lists as flat tokens and the lengths of each level."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from unpadded.ragged.arrays import Array, from_array
from unpadded.ragged.columns import cast_for, cells_of, first_missing, is_table, matrix_of, plain
from unpadded.ragged.methods import TensorMethods
from unpadded.ragged.offsets import path_of

_LISTS = (list, tuple, range)
_ARRAYS = (Tensor, np.ndarray)
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
_TIMES = (np.datetime64, np.timedelta64)

Levels = list[list[int]]

MAX_LEVELS = 64


def flatten_lists(nested: Any) -> tuple[Tensor, Levels]:
    """The tokens of `nested`, and the lengths of each ragged level, outermost first."""
    given, nested = nested, cells_of(nested)
    if isinstance(nested, np.ndarray) and nested is not given:  # a column of equal lengths
        nested = list(nested)
    if not isinstance(nested, _LISTS):
        hint = " For a dense batch, use Ragged.from_padded." if isinstance(nested, _ARRAYS) else ""
        hint = " Pick one column, or use Ragged.from_groups." if is_table(nested) else hint
        raise TypeError(f"from_list takes a list of sequences, not {type(nested).__name__}.{hint}")
    if len(nested) == 0:
        return torch.empty(0), [[]]
    if all(_kind(item) == "number" for item in nested):
        raise ValueError(
            "from_list takes a list of sequences, but was given a list of numbers. "
            "For a batch of one sequence, wrap it in another list."
        )
    return _flatten(nested, [])


def read_array(array: Array, name: str) -> Tensor:
    """`from_array`, with times as int64 counts of their own unit."""
    if not _is_time(array):
        return from_array(array)
    if np.isnat(array).any():
        raise _missing_time(array, name)
    return from_array(array.astype(np.int64))


def _flatten(items: Sequence[Any], above: Levels) -> tuple[Tensor, Levels]:
    """Reads one level: `items` is the content of all the lists of the level above, in order."""
    if len(above) > MAX_LEVELS:
        raise ValueError(f"A Ragged has at most {MAX_LEVELS} levels, but these lists nest deeper.")
    types = set(map(type, items))
    if all(issubclass(found, _NUMBERS) and not issubclass(found, _TIMES) for found in types):
        return _read_numbers(items, above), above
    if not all(issubclass(found, (*_LISTS, Tensor, TensorMethods)) for found in types):
        items = _without_times(list(map(_read_cell, items)), above)
    kinds = set(map(_kind, items))
    if kinds == {"number"}:
        if all(isinstance(item, _NUMBERS) for item in items):
            return _read_numbers(items, above), above
        tokens = [torch.as_tensor(item).unsqueeze(0) for item in items]
        return _concatenate(tokens, above), above
    if kinds <= {"list", "empty list"}:
        return _flatten(list(chain.from_iterable(items)), [*above, list(map(len, items))])
    if kinds <= {"tensor", "empty list"}:
        return _concatenate(list(map(_as_tensor, items)), above), [*above, list(map(len, items))]
    if kinds <= {"Ragged", "empty list"}:
        return _join_ragged(items, above)
    _refuse_mixture(items, above)


def _read_cell(item: Any) -> Any:
    item = plain(item)
    return matrix_of(item) if is_table(item) else item


def _without_times(items: list[Any], above: Levels) -> list[Any]:
    """`items` with their times as integers, which must all count the same unit."""
    times = {at: item for at, item in enumerate(items) if _is_time(item)}
    if not times:
        return items
    first = max(times, key=lambda at: times[at].size > 0)
    for at, item in enumerate(items):
        if at in times and np.isnat(item).any():
            raise _missing_time(item, _path(at, above))
        has_tokens = _kind(item) == "number" or (_kind(item) and len(item) > 0)
        if has_tokens and (at not in times or item.dtype != times[first].dtype):
            raise ValueError(
                f"{_path(first, above)} has dtype {times[first].dtype} but {_path(at, above)} has "
                f"{getattr(item, 'dtype', 'none')}. Cast the times to one unit."
            )
    return [item.astype(np.int64) if at in times else item for at, item in enumerate(items)]


def _is_time(item: object) -> bool:
    return isinstance(item, (np.ndarray, np.generic)) and item.dtype.kind in "mM"


def _missing_time(times: Array, name: str) -> ValueError:
    path = "".join(f"[{at}]" for at in np.argwhere(np.isnat(times))[0])
    return ValueError(f"{name}{path} is a missing time (NaT). Fill or drop it first.")


def _join_ragged(items: Sequence[Any], above: Levels) -> tuple[Tensor, Levels]:
    flats = {at: item._flat() for at, item in enumerate(items) if isinstance(item, TensorMethods)}
    first = min(flats)
    for at, flat in flats.items():
        if flat.depth != flats[first].depth:
            raise ValueError(
                f"{_path(first, above)} is a Ragged of depth {flats[first].depth} but "
                f"{_path(at, above)} has depth {flat.depth}. Give every sequence of a level the "
                "same depth."
            )
    levels = [*above, list(map(len, items))]
    for axis in range(1, flats[first].depth + 1):
        levels.append(np.concatenate([flat.lengths(axis) for flat in flats.values()]).tolist())
    tokens = [flats[at].tokens if at in flats else torch.empty(0) for at in range(len(items))]
    return _concatenate(tokens, above), levels


def _kind(item: object) -> str | None:
    if isinstance(item, _ARRAYS):
        return "tensor" if item.ndim else "number"
    if isinstance(item, _LISTS):
        return "list" if len(item) else "empty list"
    if isinstance(item, TensorMethods):
        return "Ragged"
    return "number" if isinstance(item, _NUMBERS) else None


def _as_tensor(sequence: Any) -> Tensor:
    if isinstance(sequence, np.ndarray):
        return from_array(sequence)
    return sequence if isinstance(sequence, Tensor) else torch.empty(0)


def _read_numbers(numbers: Sequence[Any], above: Levels) -> Tensor:
    if numbers and all(type(number) is np.uint64 for number in numbers):  # which torch cannot list
        return from_array(np.array(numbers))
    try:
        return torch.tensor(numbers)
    except (OverflowError, RuntimeError, ValueError):
        for at, number in enumerate(numbers):
            if isinstance(number, int) and not -(2**63) <= number < 2**63:
                message = f"{_path(at, above)} is {number}, which overflows int64."
                raise ValueError(message) from None
        raise


def _concatenate(pieces: list[Tensor], above: Levels) -> Tensor:
    # `[]` and `torch.tensor([])` say "no tokens", and nothing about their dtype or width.
    telling = (at for at, piece in enumerate(pieces) if piece.shape != (0,))
    not_default = (at for at, p in enumerate(pieces) if p.dtype != torch.get_default_dtype())
    first = next(chain(telling, not_default), 0)
    expected = _token_type(pieces[first])
    agreeing = []
    for at, piece in enumerate(pieces):
        found = _token_type(piece)
        if found == expected:
            agreeing.append(piece)
        elif piece.shape != (0,):
            what = next(key for key in expected if found[key] != expected[key])
            raise ValueError(
                f"{_path(first, above)} has {what} {expected[what]} but {_path(at, above)} has "
                f"{what} {found[what]}. All the tokens of a Ragged must have the same {what}."
            )
    return torch.cat(agreeing)


def _token_type(piece: Tensor) -> dict[str, object]:
    return {"feature shape": list(piece.shape[1:]), "dtype": piece.dtype, "device": piece.device}


def _refuse_mixture(items: Sequence[Any], above: Levels) -> NoReturn:
    kinds = list(map(_kind, items))
    if None in kinds:
        at = kinds.index(None)
        advice = "from_list takes lists, tensors, arrays, columns, Raggeds and numbers."
        advice = cast_for(items[at]) or advice
        if (missing := first_missing(items)) is not None:
            at, advice = missing, "A Ragged has no missing values. Fill or drop them first."
        raise TypeError(f"{_path(at, above)} is of type {type(items[at]).__name__}. {advice}")
    for at, item in enumerate(items):  # a column is read as a list when it lacks a value
        if kinds[at] == "list" and (missing := first_missing(item)) is not None:
            raise TypeError(f"{_path(at, above)}[{missing}] is missing. Fill or drop it first.")
    if "number" in kinds:
        number = kinds.index("number")
        sequence = next(at for at, kind in enumerate(kinds) if kind != "number")
        raise ValueError(
            f"{_path(number, above)} is a number but {_path(sequence, above)} is a sequence. "
            "Every token must be nested to the same depth."
        )
    one, other = [kind for kind in ("list", "tensor", "Ragged") if kind in kinds][:2]
    raise ValueError(
        f"{_path(kinds.index(one), above)} is a {one} but {_path(kinds.index(other), above)} "
        f"is a {other}. Give every sequence of a level the same form and depth."
    )


def _path(index: int, above: Levels) -> str:
    return "nested" + path_of(index, [np.cumsum([0, *lengths]) for lengths in above])
