"""`RNN`, `LSTM` and `GRU`.

They inherit their constructors, parameters and saved form from torch's, and replace `forward`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from unpadded._torch import is_autocasting, is_exporting_to_onnx, refresh_weights
from unpadded._tracing import whole
from unpadded.errors import SequenceError
from unpadded.nn import steps
from unpadded.nn.fused import TorchForward, are_equal, run_fused
from unpadded.nn.graphs import (
    as_fx_leaf,
    as_onnx_layers,
    is_recording_a_graph,
    is_tracing_lengths,
    through_a_pack,
)
from unpadded.nn.inputs import Input, check_width, read_input, stored_tensor
from unpadded.nn.stacking import run_stack
from unpadded.nn.states import checked_pair, checked_state, stack_rows
from unpadded.nn.steps import Pair
from unpadded.nn.streaming import Stack
from unpadded.ragged import Ragged, packing
from unpadded.ragged.container import sequences_in
from unpadded.ragged.offsets import Integers

_STEPS: dict[str, Callable[..., Any]] = {
    "RNN_TANH": steps.rnn_tanh,
    "RNN_RELU": steps.rnn_relu,
    "GRU": steps.gru,
    "LSTM": steps.lstm,
}
_NATIVE_DTYPES = (torch.float32, torch.float64)
_STAYS_IN_FLOAT = (
    "torch.ao.quantization leaves unpadded's {} as it is. For int8, use "
    'up.compile(layer.as_step(), x, state).freeze(precision="int8"), or quantize before convert.'
)


class _TorchStack(Stack, nn.RNNBase):
    def _steps(self) -> Sequence[Callable[..., Any]]:
        refresh_weights(self)
        return _bound_steps(self, self.all_weights)

    def _first_states(self, batch: int, dtype: torch.dtype | None) -> list[Any]:
        weight = next(self.parameters())
        zeros = [weight.new_zeros(shape[1:], dtype=dtype) for shape in _state_shapes(self, batch)]
        return [tuple(zeros) if self.mode == "LSTM" else zeros[0]] * self.num_layers

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's quantizers mark every module, and then pass over classes that they do not know.
        if name == "qconfig" and self.mode in ("LSTM", "GRU"):
            warnings.warn(_STAYS_IN_FLOAT.format(type(self).__name__), stacklevel=2)
        super().__setattr__(name, value)


class RNN(nn.RNN, _TorchStack):
    """`torch.nn.RNN`, for every kind of input that `unpadded.nn.LSTM` takes.

    >>> output, h = RNN(8, 16, nonlinearity="relu")(torch.randn(5, 2, 8), lengths=[5, 3])
    >>> output.shape, h.shape
    (torch.Size([5, 2, 16]), torch.Size([1, 2, 16]))
    """

    def forward(
        self, input: Input, hx: Tensor | None = None, *, lengths: Integers | None = None
    ) -> tuple[Input, Tensor]:
        return _forward(self, super().forward, input, hx, lengths)


class GRU(nn.GRU, _TorchStack):
    """`torch.nn.GRU`, for every kind of input that `unpadded.nn.LSTM` takes.

    >>> output, h = GRU(8, 16, num_layers=2)(Ragged.from_lengths(torch.randn(5, 8), [3, 2]))
    >>> output.shape, h.shape
    ((2, None, 16), torch.Size([2, 2, 16]))
    """

    def forward(
        self, input: Input, hx: Tensor | None = None, *, lengths: Integers | None = None
    ) -> tuple[Input, Tensor]:
        return _forward(self, super().forward, input, hx, lengths)


class LSTM(nn.LSTM, _TorchStack):
    """`torch.nn.LSTM`, with the same arguments, parameters and results, and no work on padding.

    >>> xs = Ragged.from_lengths(torch.randn(5, 8), [3, 0, 2])
    >>> output, (h, c) = LSTM(8, 16, bidirectional=True)(xs)
    >>> output.shape, h.shape
    ((3, None, 32), torch.Size([2, 3, 16]))

    The input is a dense tensor, a `PackedSequence`, a jagged nested tensor or a `Ragged`, and the
    output is of the same kind. A dense batch may come with `lengths=`: its padding is then never
    read, and is zero in the output. A nested `Ragged` is run along its innermost level.

    The states are `[layers * directions, sequences, features]`, in the caller's order. An empty
    sequence keeps its first state.
    """

    def forward(
        self, input: Input, hx: Pair | None = None, *, lengths: Integers | None = None
    ) -> tuple[Input, Pair]:
        return _forward(self, super().forward, input, hx, lengths)


@whole
def _forward(
    layer: nn.RNNBase, torch_forward: TorchForward, input: Any, hx: Any, lengths: Integers | None
) -> tuple[Any, Any]:
    if isinstance(input, torch.fx.Proxy):
        return as_fx_leaf(layer, input, hx, lengths)
    stored = stored_tensor(input)
    is_dense = stored is input and not stored.is_nested
    is_torch_form = lengths is None and (is_dense or isinstance(input, PackedSequence))
    is_onnx = is_exporting_to_onnx() and not layer.proj_size
    if is_torch_form and is_recording_a_graph() and not (is_onnx and is_dense):
        return torch_forward(input, hx)
    if is_dense and is_tracing_lengths(lengths):
        return through_a_pack(layer, torch_forward, input, hx, lengths)
    if is_dense and stored.dim() not in (2, 3):
        name = layer.mode.partition("_")[0]
        found = f"{stored.dim()}D tensor" if name == "RNN" else f"{stored.dim()}D"
        raise SequenceError(
            f"{name}: Expected input to be 2D or 3D, got {found} instead. "
            "It must be [steps, features], or a batch of those."
        )

    weights = layer.all_weights
    first = weights[0][0]
    dtype = _checked_dtype(stored, first)
    has_native_loop = first.is_cpu and dtype in _NATIVE_DTYPES  # or torch's kernels are faster
    if is_torch_form and not has_native_loop:
        if is_dense:
            return torch_forward(input, hx)
        layout = packing.read_layout(input)  # torch takes a pack, its width and its state on trust
        if not are_equal(np.diff(layout.offsets)):
            check_width(stored, layer.input_size)
            _given_states(layer, hx, len(layout.order), True, first)
            return torch_forward(input, hx)

    xs, restore, is_batched = read_input(input, lengths, layer.batch_first)
    tokens, batch = xs.flat_values, sequences_in(xs)
    check_width(tokens, layer.input_size)
    states = None if hx is None else _given_states(layer, hx, batch, is_batched, first)
    if is_onnx:
        states = states or [*map(tokens.new_zeros, _state_shapes(layer, batch))]
        output, finals = as_onnx_layers(layer, input, lengths, xs, restore, states)
        finals = finals if is_batched else [final.squeeze(1) for final in finals]
        return output, tuple(finals) if layer.mode == "LSTM" else finals[0]
    if has_native_loop or torch.compiler.is_exporting() or len(tokens) == 0:
        xs = xs if tokens.dtype is dtype else xs.to(dtype)
        ys, finals = _run_scans(layer, weights, xs, states, is_batched)
    else:
        shapes = _state_shapes(layer, batch)
        states = states or [*map(tokens.new_zeros, shapes)]
        ys, finals = run_fused(torch_forward, xs, states, layer.batch_first)
    return restore(ys), tuple(finals) if layer.mode == "LSTM" else finals[0]


def _run_scans(
    layer: nn.RNNBase,
    weights: list[list[nn.Parameter]],
    xs: Ragged,
    states: list[Tensor] | None,
    is_batched: bool,
) -> tuple[Tensor, list[Tensor]]:
    is_lstm = layer.mode == "LSTM"
    inits: Iterable[Any]
    if states is None:
        c = xs.flat_values.new_zeros(sequences_in(xs), layer.hidden_size)
        h = c[:, : layer.proj_size] if layer.proj_size else c
        inits = repeat((h, c) if is_lstm else h)
    else:
        rows = [state.to(xs.dtype).unbind() for state in states]
        inits = zip(*rows, strict=True) if is_lstm else rows[0]

    pairs = zip(_bound_steps(layer, weights), inits, strict=False)
    passes = [(step, init, None) for step, init in pairs]
    dropout = layer.dropout if layer.training else 0.0
    ys, finals = run_stack(passes, xs, bool(layer.bidirectional), dropout)
    parts = zip(*finals, strict=True) if is_lstm else [finals]
    return ys, list(map(stack_rows, parts, repeat(is_batched)))


def _bound_steps(layer: nn.RNNBase, weights: list[list[nn.Parameter]]) -> list[Callable[..., Any]]:
    step: Callable[..., Any] = steps.projected_lstm if layer.proj_size else _STEPS[layer.mode]
    no_biases = () if layer.bias else (None, None)
    return [partial(step, *own[:2], *no_biases, *own[2:]) for own in weights]


def _checked_dtype(tokens: Tensor, weight: Tensor) -> torch.dtype:
    if tokens.dtype != weight.dtype and not (
        tokens.is_floating_point() and is_autocasting(tokens.device)
    ):
        raise SequenceError(
            f"RNN input dtype ({tokens.dtype}) does not match weight dtype ({weight.dtype}). "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({tokens.dtype}). "
            "Embed token ids first."
        )
    if tokens.device != weight.device:
        raise SequenceError(
            "Input and parameter tensors are not at the same device: the input is on "
            f"{tokens.device} and the layer on {weight.device}. Move one of them."
        )
    return weight.dtype


def _state_shapes(layer: nn.RNNBase, batch: int) -> list[tuple[int, int, int]]:
    cells = layer.num_layers * (2 if layer.bidirectional else 1)
    h = (cells, batch, layer.proj_size or layer.hidden_size)
    return [h, (cells, batch, layer.hidden_size)] if layer.mode == "LSTM" else [h]


def _given_states(
    layer: nn.RNNBase, hx: Any, batch: int, is_batched: bool, weight: Tensor
) -> list[Tensor] | None:
    if hx is None:
        return None
    shapes, dtype = _state_shapes(layer, batch), weight.dtype
    if layer.mode != "LSTM":
        states = [checked_state(hx, "hidden", shapes[0], is_batched, dtype)]
    else:
        states = checked_pair(hx, shapes, is_batched, dtype)
    for state in states:
        if not (state.is_cpu and weight.is_cpu) and state.device != weight.device:
            raise SequenceError(
                "Input and hidden tensors are not at the same device, found input tensor at "
                f"{weight.device} and hidden tensor at {state.device}. Move the state."
            )
    return states
