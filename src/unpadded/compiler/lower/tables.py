"""The two tables that say what each ATen op means. Both are keyed by the op's name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from unpadded.compiler.ir import Node

Definition = TypeVar("Definition", bound=Callable[..., Any])
MaybeTensor = Tensor | None


class Read(Protocol):
    """Gives the node of a tensor or a number, broadcast to `shape` and cast to `dtype`."""

    def __call__(
        self,
        value: Tensor | float,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Node: ...


# `primitive(read, result, *arguments)` builds the node of the op's real `result`.
PRIMITIVES: dict[str, Callable[..., Node]] = {}

# `decomposition(*arguments)` computes the op with simpler torch ops, which are recorded in turn.
# It is never differentiated. It may return NotImplemented, to leave a case to the primitive.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def primitive(*names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        PRIMITIVES.update(dict.fromkeys(names, definition))
        return definition

    return register


def decomposes(*names: str, widen: bool = False) -> Callable[[Definition], Definition]:
    """With `widen`, half-precision arguments are computed on in float32, as torch's kernels do."""

    def register(definition: Definition) -> Definition:
        @wraps(definition)
        def widened(*args: Any, **kwargs: Any) -> Any:
            return definition(*[a.float() if _is_half(a) else a for a in args], **kwargs)

        DECOMPOSITIONS.update(dict.fromkeys(names, widened if widen else definition))
        return definition

    return register


def decompose_all(table: dict[str, Callable[..., Any]], widen: bool = False) -> None:
    for name, definition in table.items():
        decomposes(name, widen=widen)(definition)


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
