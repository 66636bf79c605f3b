"""The layers in a graph that has to run without Python, and so holds torch's own operators."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from unpadded.nn.fused import TorchForward

_is_tracing = cast(Any, torch.jit).is_tracing  # public, but missing from torch.jit.__all__


def is_recording_a_graph() -> bool:
    return _is_tracing() or torch.compiler.is_exporting()


def is_tracing_lengths(lengths: object) -> bool:
    """Whether a trace can take `lengths` as an input. A pack cannot hold an empty sequence."""
    return isinstance(lengths, Tensor) and _is_tracing() and bool((lengths > 0).all())


def through_a_pack(
    layer: nn.RNNBase, forward: TorchForward, input: Tensor, hx: Any, lengths: Any
) -> tuple[Tensor, Any]:
    packed = pack_padded_sequence(input, lengths.cpu(), layer.batch_first, enforce_sorted=False)
    output, final = forward(packed, hx)
    steps = input.size(1 if layer.batch_first else 0)
    return pad_packed_sequence(output, layer.batch_first, total_length=steps)[0], final


def as_fx_leaf(layer: nn.RNNBase, input: torch.fx.Proxy, hx: Any, lengths: Any) -> tuple[Any, Any]:
    """`torch.fx` looks inside any module that is not torch's own. This makes it one node again."""
    tracer: Any = input.tracer
    options = {} if lengths is None else {"lengths": lengths}
    result = tracer.create_proxy("call_module", tracer.path_of_module(layer), (input, hx), options)
    return result[0], result[1]
