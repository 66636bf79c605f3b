"""`Ragged` as a pytree node, so that torch finds its tokens wherever it looks for tensors.

An exported graph takes and returns the offsets too, since there the lengths are data.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import GetAttrKey, register_pytree_node
from unpadded._tracing import is_dynamo_compiling
from unpadded.ragged.container import Ragged, unchecked

_EXPORTERS = (
    *("torch.export", "torch._export", "torch.onnx", "torch.fx._pytree", "torch.fx.graph"),
    *("torch._dynamo.eval_frame", "torch._dynamo.functional_export", "torch._inductor"),
    *("torch._functorch.aot_autograd", "torch._functorch._aot_autograd"),
)


@dataclass(frozen=True, eq=False)
class _TreeContext:
    """The offsets as a pytree's structure, so that `tree_map` sees the tokens alone.

    As a leaf they would be scaled, cast or moved with the tokens. Structures are compared with
    `==`, which a bare tensor answers with a tensor.
    """

    offsets: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TreeContext) and torch.equal(self.offsets, other.offsets)

    def __hash__(self) -> int:
        return hash(len(self.offsets))


def _is_for_an_exported_graph() -> bool:
    """Whether it is torch's exporter that asks, or a graph that it has made.

    torch has one registry for those and for `tree_map`, so only the caller tells them apart.
    """
    if is_dynamo_compiling():
        return False
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "torch.utils._pytree"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_EXPORTERS)


def _flatten(ragged: Ragged) -> tuple[list[Any], _TreeContext | None]:
    if _is_for_an_exported_graph():
        return [ragged.values, ragged.offsets], None
    return [ragged.values], _TreeContext(ragged.offsets)


def _flatten_with_keys(ragged: Ragged) -> tuple[list[tuple[Any, Any]], _TreeContext | None]:
    children, context = _flatten(ragged)
    return [*zip(map(GetAttrKey, ("values", "offsets")), children, strict=False)], context


def _unflatten(children: Iterable[Any], context: _TreeContext | None) -> Ragged:
    # Unchecked, because torch rebuilds trees around placeholders such as None.
    return unchecked(*children, *([context.offsets] if context else []))


register_pytree_node(
    Ragged,
    _flatten,
    _unflatten,
    serialized_type_name="unpadded.Ragged",
    flatten_with_keys_fn=_flatten_with_keys,
)
