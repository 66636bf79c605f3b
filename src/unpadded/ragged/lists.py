"""Reading nested Python lists as flat tokens and the lengths of each level."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from unpadded.ragged.arrays import from_array
from unpadded.ragged.methods import TensorMethods
from unpadded.ragged.offsets import path_of

_LISTS = (list, tuple, range)
_ARRAYS = (Tensor, np.ndarray)
_NUMBERS = (int, float, complex, np.number, np.bool_)

Levels = list[list[int]]

MAX_LEVELS = 64


def flatten_lists(nested: Sequence[Any]) -> tuple[Tensor, Levels]:
    """The tokens of `nested`, and the lengths of each ragged level, outermost first."""
    if not isinstance(nested, _LISTS):
        hint = " For a dense batch, use Ragged.from_padded." if isinstance(nested, _ARRAYS) else ""
        raise TypeError(f"from_list takes a list of sequences, not {type(nested).__name__}.{hint}")
    if len(nested) == 0:
        return torch.empty(0), [[]]
    if all(_kind(item) == "number" for item in nested):
        raise ValueError(
            "from_list takes a list of sequences, but was given a list of numbers. "
            "For a batch of one sequence, wrap it in another list."
        )
    return _flatten(nested, [])


def _flatten(items: Sequence[Any], above: Levels) -> tuple[Tensor, Levels]:
    """Reads one level: `items` is the content of all the lists of the level above, in order."""
    if len(above) > MAX_LEVELS:
        raise ValueError(f"A Ragged has at most {MAX_LEVELS} levels, but these lists nest deeper.")
    types = set(map(type, items))
    if all(issubclass(found, _NUMBERS) for found in types):
        return _read_numbers(items, above), above
    kinds = set(map(_kind, items))
    if kinds == {"number"}:
        tokens = [torch.as_tensor(item).unsqueeze(0) for item in items]
        return _concatenate(tokens, above), above
    if kinds <= {"list", "empty list"}:
        return _flatten(list(chain.from_iterable(items)), [*above, list(map(len, items))])
    if kinds <= {"tensor", "empty list"}:
        return _concatenate(list(map(_as_tensor, items)), above), [*above, list(map(len, items))]
    if kinds <= {"Ragged", "empty list"}:
        return _join_ragged(items, above)
    _refuse_mixture(items, above)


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
        raise TypeError(
            f"{_path(at, above)} is of type {type(items[at]).__name__}. "
            "from_list takes lists, tensors, arrays, Raggeds and numbers."
        )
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
