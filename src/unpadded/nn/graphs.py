"""The layers in a graph that has to run without Python, and so holds torch's own operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from unpadded.export.onnx_layers import onnx_layer
from unpadded.nn.fused import TorchForward
from unpadded.ragged import Ragged, traced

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


def as_onnx_layers(
    layer: nn.RNNBase,
    input: Any,
    lengths: Any,
    xs: Ragged,
    restore: Callable[[Tensor], Any],
    states: Sequence[Tensor],
) -> tuple[Any, list[Tensor]]:
    """The output and the last states. A padded batch goes through as it is."""
    is_padded = isinstance(input, Tensor) and input.dim() == 3
    if is_padded:
        padded = input.transpose(0, 1) if layer.batch_first else input
    else:
        steps = traced.largest(F.pad(xs.lengths, (1, 0), value=1))
        padded = xs.to_padded(batch_first=False, total_length=steps)
    counts = None if is_padded and lengths is None else xs.lengths.to(padded.device, torch.int32)
    directions, finals = 1 + layer.bidirectional, []
    for first in range(0, len(layer.all_weights), directions):
        own = slice(first, first + directions)
        padded = F.dropout(padded, layer.dropout) if first and layer.training else padded
        inits = [state[own] for state in states]
        padded, last = onnx_layer(layer.mode, layer.all_weights[own], padded, counts, inits)
        finals.append(last)
    if is_padded:
        output = padded.transpose(0, 1) if layer.batch_first else padded
    else:
        real = Ragged.from_padded(padded, xs.lengths, batch_first=False)
        output = restore(xs.with_flat_values(real.flat_values).flat_values)  # which equates sizes
    return output, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def as_fx_leaf(layer: nn.RNNBase, input: torch.fx.Proxy, hx: Any, lengths: Any) -> tuple[Any, Any]:
    """`torch.fx` looks inside any module that is not torch's own. This makes it one node again."""
    tracer: Any = input.tracer
    options = {} if lengths is None else {"lengths": lengths}
    result = tracer.create_proxy("call_module", tracer.path_of_module(layer), (input, hx), options)
    return result[0], result[1]
