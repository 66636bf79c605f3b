"""The fused kernels that `nn.LSTMCell` and `nn.GRUCell` call on a GPU.

Each forward op also returns a workspace, which its backward op reads. The layouts are those of
torch's kernels (`aten/src/ATen/native/cuda/RNN.cu`), since a recording is checked against them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from unpadded.compiler.lower.tables import MaybeTensor, decomposes


def _biased(gates: Tensor, bias: MaybeTensor) -> Tensor:
    return gates if bias is None else gates + bias


def _through_sigmoid(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


def _through_tanh(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@decomposes("_thnn_fused_lstm_cell", widen=True)
def _lstm(
    from_input: Tensor,
    from_state: Tensor,
    c: Tensor,
    input_bias: MaybeTensor = None,
    hidden_bias: MaybeTensor = None,
) -> tuple[Tensor, Tensor, Tensor]:
    # Both biases join the input's share, which is computed before the loop.
    i, f, g, o = (_biased(_biased(from_input, input_bias), hidden_bias) + from_state).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    next_c = f * c + i * g
    return o * next_c.tanh(), next_c, torch.cat([i, f, g, o], 1)


@decomposes("_thnn_fused_lstm_cell_backward_impl", widen=True)
def _lstm_backward(
    grad_h: MaybeTensor,
    grad_c: MaybeTensor,
    c: Tensor,
    next_c: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, MaybeTensor]:
    grad_h, grad_c = (torch.zeros_like(c) if grad is None else grad for grad in (grad_h, grad_c))
    i, f, g, o = workspace.chunk(4, 1)
    squashed = next_c.tanh()
    to_next_c = grad_c + _through_tanh(grad_h * o, squashed)
    to_each_gate = [
        _through_sigmoid(to_next_c * g, i),
        _through_sigmoid(to_next_c * c, f),
        _through_tanh(to_next_c * i, g),
        _through_sigmoid(grad_h * squashed, o),
    ]
    to_gates = torch.cat(to_each_gate, 1)
    return to_gates, to_next_c * f, to_gates.sum(0) if has_bias else None


@decomposes("_thnn_fused_gru_cell", widen=True)
def _gru(
    from_input: Tensor,
    from_state: Tensor,
    h: Tensor,
    input_bias: MaybeTensor = None,
    hidden_bias: MaybeTensor = None,
) -> tuple[Tensor, Tensor]:
    x_reset, x_keep, x_new = _biased(from_input, input_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _biased(from_state, hidden_bias).chunk(3, 1)
    reset, keep = (x_reset + h_reset).sigmoid(), (x_keep + h_keep).sigmoid()
    new = (x_new + reset * h_new).tanh()
    return new + keep * (h - new), torch.cat([reset, keep, new, h, h_new], 1)


@decomposes("_thnn_fused_gru_cell_backward", widen=True)
def _gru_backward(
    grad: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor]:
    reset, keep, new, h, h_new = workspace.chunk(5, 1)
    to_new = _through_tanh(grad * (1 - keep), new)
    to_gates = [_through_sigmoid(to_new * h_new, reset), _through_sigmoid(grad * (h - new), keep)]
    to_input = torch.cat([*to_gates, to_new], 1)
    to_state = torch.cat([*to_gates, to_new * reset], 1)
    if not has_bias:
        return to_input, to_state, grad * keep, None, None
    return to_input, to_state, grad * keep, to_input.sum(0), to_state.sum(0)
