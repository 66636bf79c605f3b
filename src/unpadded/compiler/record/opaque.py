"""Work on weights alone, which torch does once for a call and so needs no lowering."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unpadded.compiler.ir import Node, build
from unpadded.compiler.ir.node import Opaque
from unpadded.compiler.record.capture import map_arguments, map_tensors, tensors_in
from unpadded.compiler.record.storages import Storages, as_real


@dataclass(frozen=True)
class _Outline:
    shape: torch.Size | None  # of a tensor, or `None` for a float
    is_complex: bool


@dataclass(frozen=True, eq=False)
class BoundFunction:
    """A function with all but its tensors bound."""

    name: str
    function: Callable[..., Any]
    arguments: Any

    @staticmethod
    def of(
        name: str,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        floats: Container[Tensor] = (),
    ) -> BoundFunction:
        """`floats` are the tensors that stand for numbers."""

        def outline(tensor: Tensor) -> _Outline:
            return _Outline(None if tensor in floats else tensor.shape, tensor.is_complex())

        return BoundFunction(name, function, map_tensors(outline, (args, kwargs)))

    def __call__(self, *values: Tensor) -> Any:
        def fill(outline: _Outline) -> Tensor | float:
            value = next(given)
            if outline.is_complex and not value.is_complex():  # since it is the value of a node
                value = torch.complex(*value.reshape(-1, 2).unbind(1))
            return float(value) if outline.shape is None else value.reshape(outline.shape)

        given = iter(values)
        args, kwargs = map_arguments(_Outline, fill, self.arguments)
        return self.function(*args, **kwargs)


def opaque_nodes(
    storages: Storages,
    call: BoundFunction,
    inputs: Sequence[Tensor],
    results: Any,
    linear_arguments: int = 0,
) -> list[Node]:
    def function(position: int) -> Opaque:
        def compute(*args: Tensor) -> Tensor:
            return as_real(tensors_in(call(*args))[position])

        return Opaque(call.name, compute, linear_arguments)

    args = [storages.read(tensor) for tensor in inputs]
    return [
        build.opaque(function(at), args, result.numel(), result.dtype)
        for at, result in enumerate(map(as_real, tensors_in(results)))
    ]
