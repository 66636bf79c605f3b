"""What `nn.RNN`, `nn.LSTM` and `nn.GRU` call, as their equations. It replaces fused kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.compiler.refusal import Refusal

States = Sequence[Tensor]


def _lstm(from_input: Tensor, from_state: Tensor, states: States) -> list[Tensor]:
    i, f, g, o = (from_input + from_state).chunk(4, -1)
    c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru(from_input: Tensor, from_state: Tensor, states: States) -> list[Tensor]:
    x_reset, x_keep, x_new = from_input.chunk(3, -1)
    h_reset, h_keep, h_new = from_state.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_keep + h_keep).sigmoid() * (states[0] - new)]


def _stack(update: Callable[..., States], x: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    if not isinstance(options[0], bool):
        raise Refusal("gives a recurrent layer a PackedSequence", "Give it a dense tensor")
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    firsts, directions = [hx] if isinstance(hx, Tensor) else hx, 1 + is_bidirectional
    tokens, finals = x.unbind(int(is_batch_first)), list[States]()
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        if layer and dropout and is_training:
            tokens = tuple(F.dropout(token, dropout) for token in tokens)
        outputs = []
        for order in (1, -1)[:directions]:
            w_ih, w_hh, *rest = weights[len(finals) * count :][:count]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            states, ys = [first[len(finals)] for first in firsts], []
            for token in tokens[::order]:
                gates = F.linear(token, w_ih, b_ih), F.linear(states[0], w_hh, b_hh)
                h, *others = update(*gates, states)
                states = [F.linear(h, *projection) if projection else h, *others]
                ys.append(states[0])
            outputs.append(ys[::order])
            finals.append(states)
        tokens = tuple(torch.cat(parts, -1) for parts in zip(*outputs, strict=True))
    return torch.stack(tokens, int(is_batch_first)), *map(torch.stack, zip(*finals, strict=True))


RECURRENT_LAYERS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.lstm: partial(_stack, _lstm),
    torch.gru: partial(_stack, _gru),
    torch.rnn_tanh: partial(_stack, lambda x, h, _: [(x + h).tanh()]),
    torch.rnn_relu: partial(_stack, lambda x, h, _: [(x + h).relu()]),
}
