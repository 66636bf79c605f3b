"""Stacks of GRUs and LSTMs over padded batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from unpadded.fluid import layers
from unpadded.fluid.dtypes import DType
from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.layers.padded_rnn import (
    Activation,
    BasicGRUUnit,
    BasicLSTMUnit,
    masked_rnn,
    with_suffix,
)
from unpadded.fluid.layers.utils import flatten
from unpadded.fluid.param_attr import Attr
from unpadded.fluid.variable import Variable

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "basic_gru", "basic_lstm"]


def basic_gru(
    input: Variable,
    init_hidden: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    gate_activation: Activation = None,
    activation: Activation = None,
    dtype: DType = "float32",
    name: str = "basic_gru",
) -> tuple[Variable, ...]:
    """The outputs, and the last states as `[layers * directions, batch, hidden_size]`."""

    def unit(name: str, weights: Attr, bias: Attr) -> Callable[..., Any]:
        return BasicGRUUnit(name, hidden_size, weights, bias, gate_activation, activation, dtype)

    stack = _Stack(
        unit, name, param_attr, bias_attr, num_layers, dropout_prob, "downgrade_in_infer"
    )
    return stack.run(input, [init_hidden], hidden_size, sequence_length, bidirectional, batch_first)


def basic_lstm(
    input: Variable,
    init_hidden: Variable | None,
    init_cell: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    gate_activation: Activation = None,
    activation: Activation = None,
    forget_bias: float = 1.0,
    dtype: DType = "float32",
    name: str = "basic_lstm",
) -> tuple[Variable, ...]:
    """The outputs, the last hidden states and the last cells."""

    def unit(name: str, weights: Attr, bias: Attr) -> Callable[..., Any]:
        return BasicLSTMUnit(name, hidden_size, weights, bias, forget_bias=forget_bias, dtype=dtype)

    stack = _Stack(unit, name, param_attr, bias_attr, num_layers, dropout_prob, "upscale_in_train")
    inits = [init_hidden, init_cell]
    return stack.run(input, inits, hidden_size, sequence_length, bidirectional, batch_first)


@dataclass
class _Stack:
    make_unit: Callable[[str, Attr, Attr], Callable[..., Any]]
    name: str
    param_attr: Attr
    bias_attr: Attr
    depth: int
    dropout_prob: float | None
    dropout_implementation: str

    def run(
        self,
        input: Variable,
        inits: Sequence[Variable | None],
        width: int,
        lengths: Variable | None,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Variable, ...]:
        """Each direction is a whole stack of its own: they meet only in the results."""
        directions = 1 + bidirectional
        x = layers.transpose(input, [1, 0, 2]) if batch_first else input
        shape = [self.depth, directions, -1, width]
        given = [init and layers.reshape(init, shape) for init in inits]
        zeros = layers.fill_constant_batch_size_like(x, [-1, width], x.dtype, 0.0, 1)
        outputs, finals = [], []
        for direction in range(directions):
            states = [[s[at, direction] if s else zeros for s in given] for at in range(self.depth)]
            output, final = self._one_way(x, states, lengths, is_reverse=bool(direction))
            outputs.append(output)
            finals.append(final)
        output = layers.concat(outputs, 2)
        last = [
            layers.stack([final[at][part] for at in range(self.depth) for final in finals])
            for part in range(len(inits))
        ]
        return layers.transpose(output, [1, 0, 2]) if batch_first else output, *last

    def _one_way(self, x: Variable, states: Any, lengths: Variable | None, is_reverse: bool) -> Any:
        scope, way = (f"{self.name}_reverse", "bw") if is_reverse else (self.name, "fw")
        for at, state in enumerate(states):
            weights = with_suffix(self.param_attr, f"_{way}_w_{at}")
            unit = self.make_unit(
                f"{scope}_layers_{at}", weights, with_suffix(self.bias_attr, f"_{way}_b_{at}")
            )
            step = partial(_state_only, unit)
            history = masked_rnn(step, x, state, lengths, is_reverse)[1]
            x, states[at] = history[0], [steps[0 if is_reverse else -1] for steps in history]
            if self.dropout_prob:
                x = layers.dropout(
                    x, self.dropout_prob, dropout_implementation=self.dropout_implementation
                )
        return x, states


def _state_only(unit: Callable[..., Any], token: Variable, state: list[Variable]) -> Any:
    return [], flatten(unit(token, *state))


__getattr__ = unsupported_names(__name__)
