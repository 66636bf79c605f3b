"""Nested structures of variables. Unlike in torch's trees, a list matches a tuple."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any


def is_sequence(seq: object) -> bool:
    return isinstance(seq, (list, tuple, dict))


def flatten(nest: Any) -> list[Any]:
    if not is_sequence(nest):
        return [nest]
    children = [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest
    return [leaf for child in children for leaf in flatten(child)]


def pack_sequence_as(structure: Any, flat_sequence: Sequence[Any]) -> Any:
    if (count := len(flatten(structure))) != len(flat_sequence):
        raise ValueError(f"A structure of {count} leaves cannot hold {len(flat_sequence)} values.")
    return _packed(structure, iter(flat_sequence))


def map_structure(func: Callable[..., Any], *structure: Any) -> Any:
    leaves = [flatten(nest) for nest in structure]
    if len(set(map(len, leaves))) > 1:
        raise ValueError(f"These must have one structure: {', '.join(map(repr, structure))}.")
    return pack_sequence_as(structure[0], [*map(func, *leaves)])


def _packed(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, dict):
        return {key: _packed(structure[key], leaves) for key in sorted(structure)}
    if not is_sequence(structure):
        return next(leaves)
    children = [_packed(child, leaves) for child in structure]
    return getattr(structure, "_make", type(structure))(children)
