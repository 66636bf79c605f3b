"""torch's plain layers as ONNX's own `RNN`, `GRU` and `LSTM`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# ONNX's operator, where torch has each of its gates, and its attributes for one direction.
_OPERATORS = {
    "RNN_TANH": ("RNN", [0], {"activations": ["Tanh"]}),
    "RNN_RELU": ("RNN", [0], {"activations": ["Relu"]}),
    "GRU": ("GRU", [1, 0, 2], {}),
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
}


def onnx_layer(
    mode: str,
    weights: Sequence[Sequence[Tensor]],
    padded: Tensor,
    lengths: Tensor | None,
    states: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """One layer on `[steps, batch, features]`, with the `weights` of each of its directions."""
    (operator, gates, each), directions = _OPERATORS[mode], len(weights)
    (steps, batch, _), width = padded.shape, states[0].shape[2]
    w, r, *biases = (
        torch.stack([torch.cat([t.narrow(0, at * width, width) for at in gates]) for t in pair])
        for pair in zip(*weights, strict=True)
    )
    attributes: dict[str, Any] = {name: value * directions for name, value in each.items()}
    attributes["direction"] = "forward" if directions == 1 else "bidirectional"
    attributes |= {"hidden_size": width} | ({"linear_before_reset": 1} if mode == "GRU" else {})
    ys, *finals = torch.onnx.ops.symbolic_multi_out(
        operator,
        [padded, w, r, torch.cat(biases, 1) if biases else None, lengths, *states],
        attributes,
        dtypes=[padded.dtype] * (1 + len(states)),
        shapes=[(steps, directions, batch, width), *(state.shape for state in states)],
    )
    if lengths is not None:  # ONNX Runtime gives an empty sequence a state of zeros
        pairs = zip(finals, states, strict=True)
        finals = [final.where(lengths.unsqueeze(1) > 0, state) for final, state in pairs]
    return ys.transpose(1, 2).flatten(2), finals
