"""Work on weights alone, which torch does once for a call and so needs no lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unpadded.compiler.ir import Node, build
from unpadded.compiler.ir.node import Opaque
from unpadded.compiler.record.capture import map_tensors, tensors_in
from unpadded.compiler.record.storages import Storages


@dataclass(frozen=True, eq=False)
class BoundFunction:
    """A function with all but its tensors bound."""

    name: str
    function: Callable[..., Any]
    arguments: Any

    @staticmethod
    def of(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> BoundFunction:
        return BoundFunction(
            name, function, map_tensors(lambda t: t.detach().to("meta"), (args, kwargs))
        )

    def __call__(self, *values: Tensor) -> Any:
        given = iter(values)
        args, kwargs = map_tensors(lambda like: next(given).reshape(like.shape), self.arguments)
        return self.function(*args, **kwargs)


def opaque_nodes(
    storages: Storages,
    call: BoundFunction,
    inputs: Sequence[Tensor],
    results: Any,
    linear_arguments: int = 0,
) -> list[Node]:
    def function(position: int) -> Opaque:
        return Opaque(call.name, lambda *args: tensors_in(call(*args))[position], linear_arguments)

    args = [storages.read(tensor) for tensor in inputs]
    return [
        build.opaque(function(at), args, result.numel(), result.dtype)
        for at, result in enumerate(tensors_in(results))
    ]
