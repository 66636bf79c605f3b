"""The arguments that `generate` and `beam_search` share, checked and taken apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded._tree import flatten
from unpadded.compiler.record import Arguments
from unpadded.ragged import Ragged
from unpadded.steps.flat_step import FlatStep, Step


def read_prompt(step: Step, first: Any, init: Any, static: Any) -> tuple[FlatStep, Arguments[Any]]:
    """The step, and the arguments of its first call."""
    is_integer = isinstance(first, Tensor) and not (
        first.is_floating_point() or first.is_complex() or first.dtype is torch.bool
    )
    if not is_integer or first.dim() != 1:
        raise (ValueError if is_integer else TypeError)(
            f"first is {describe(first)}, but must be an integer tensor with one start token "
            "for each sequence, such as torch.full((batch,), start)."
        )
    parts, trees = zip(*map(flatten, (first.long(), init, static)), strict=True)
    flat, leaves = FlatStep(step, trees), Arguments(*parts)
    if not have_rows(leaves.leaves[1:], first.numel()):
        refuse_rows(
            leaves.leaves, flat.names(("first", "init", "static")).leaves, len(first), "first"
        )
    return flat, leaves


def have_rows(leaves: Sequence[Any], rows: int) -> bool:
    return all(isinstance(leaf, (Tensor, Ragged)) and leaf.shape[:1] == (rows,) for leaf in leaves)


def refuse_rows(leaves: Sequence[Any], names: Sequence[str], rows: int, source: str) -> None:
    for name, leaf in zip(names, leaves, strict=True):
        if not isinstance(leaf, (Tensor, Ragged)):
            raise TypeError(f"{name} must be a tensor or a Ragged, not {type(leaf).__name__}.")
        if leaf.shape[:1] != (rows,):
            actual = f"has {len(leaf)} rows" if leaf.dim() else "has no axes"
            raise ValueError(f"{name} {actual}, but {source} has {rows}. It needs a row for each.")


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"of type {type(value).__name__}"
