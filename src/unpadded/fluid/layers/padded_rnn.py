"""Cells as objects, and `rnn`, which runs one over a padded batch as a `StaticRNN`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from unpadded.fluid import unique_name
from unpadded.fluid.building import Layer
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.initializer import Constant
from unpadded.fluid.layers.activations import sigmoid, tanh
from unpadded.fluid.layers.arithmetic import elementwise_mul
from unpadded.fluid.layers.basics import concat, shape
from unpadded.fluid.layers.inputs import fill_constant_batch_size_like
from unpadded.fluid.layers.lod import sequence_mask
from unpadded.fluid.layers.reductions import matmul
from unpadded.fluid.layers.static_rnn import StaticRNN
from unpadded.fluid.layers.tensors import reverse, split, transpose
from unpadded.fluid.layers.utils import flatten, map_structure, pack_sequence_as
from unpadded.fluid.param_attr import Attr, as_param_attr, weight
from unpadded.fluid.variable import Variable

Activation = Callable[[Variable], Variable] | None


class _Unit:
    """A step whose parameters are made at its first call, when the input's width is known."""

    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        gate_activation: Activation = None,
        activation: Activation = None,
        dtype: DType = "float32",
    ) -> None:
        self._name = unique_name.generate(f"{name_scope}/{type(self).__name__}")
        self._width, self._attrs, self._dtype = (
            hidden_size,
            (param_attr, bias_attr),
            as_dtype(dtype),
        )
        self._gate, self._squash = gate_activation or sigmoid, activation or tanh
        self._parameters: dict[str, tuple[Variable, Variable]] = {}

    def _affine(self, x: Variable, h: Variable, gates: int, suffix: str = "") -> Variable:
        if suffix not in self._parameters:
            layer, size = Layer(type(self).__name__, self._name), gates * self._width
            for_weight, for_bias = (with_suffix(attr, suffix) for attr in self._attrs)
            self._parameters[suffix] = (
                weight(layer, for_weight, [x.shape[-1] + self._width, size], self._dtype),
                weight(layer, for_bias, [size], self._dtype, Constant(), "b"),
            )
        weights, offset = self._parameters[suffix]
        return matmul(concat([x, h], 1), weights) + offset


def with_suffix(given: Attr, suffix: str) -> Attr:
    attr = as_param_attr(given)
    return dataclasses.replace(attr, name=attr.name and attr.name + suffix)


class BasicGRUUnit(_Unit):
    def __call__(self, input: Variable, pre_hidden: Variable) -> Variable:
        reset, update = split(self._gate(self._affine(input, pre_hidden, 2, "_gate")), 2, 1)
        candidate = self._squash(self._affine(input, reset * pre_hidden, 1, "_candidate"))
        return update * pre_hidden + (1 - update) * candidate


class BasicLSTMUnit(_Unit):
    """The gates are in the order i, g, f, o. Like Paddle's, it uses only sigmoid and tanh."""

    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        gate_activation: Activation = None,
        activation: Activation = None,
        forget_bias: float = 1.0,
        dtype: DType = "float32",
    ) -> None:
        super().__init__(name_scope, hidden_size, param_attr, bias_attr, dtype=dtype)
        self._forget_bias = forget_bias

    def __call__(
        self, input: Variable, pre_hidden: Variable, pre_cell: Variable
    ) -> tuple[Variable, Variable]:
        i, g, f, o = split(self._affine(input, pre_hidden, 4), 4)
        cell = pre_cell * sigmoid(f + self._forget_bias) + sigmoid(i) * tanh(g)
        return tanh(cell) * sigmoid(o), cell


class RNNCell:
    """A subclass defines `call(inputs, states)`, which returns the outputs and the new states."""

    def call(self, inputs: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define call(inputs, states).")

    def __call__(self, inputs: Any, states: Any, **kwargs: Any) -> Any:
        return self.call(inputs, states, **kwargs)

    @property
    def state_shape(self) -> Any:
        raise NotImplementedError(
            f"{type(self).__name__} must define state_shape, or be given its initial states."
        )

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: DType | None = "float32",
        init_value: float = 0,
        batch_dim_idx: int = 0,
    ) -> Any:
        like, kind = flatten(batch_ref)[0], dtype or getattr(self, "state_dtype", "float32")

        def filled(sizes: Any) -> Any:
            if isinstance(sizes, dict):
                return {key: filled(part) for key, part in sizes.items()}
            if not isinstance(sizes[0], int):
                return type(sizes)(map(filled, sizes))
            sizes = sizes if sizes[0] == -1 else [-1, *sizes]
            return fill_constant_batch_size_like(like, sizes, kind, init_value, batch_dim_idx)

        return filled(self.state_shape if shape is None else shape)


class GRUCell(RNNCell):
    def __init__(self, hidden_size: int, *args: Any, name: str = "GRUCell", **kwargs: Any) -> None:
        self.hidden_size = hidden_size
        self.gru_unit = BasicGRUUnit(name, hidden_size, *args, **kwargs)

    def call(self, inputs: Variable, states: Variable) -> Any:
        hidden = self.gru_unit(inputs, states)
        return hidden, hidden

    @property
    def state_shape(self) -> Any:
        return [self.hidden_size]


class LSTMCell(RNNCell):
    def __init__(self, hidden_size: int, *args: Any, name: str = "LSTMCell", **kwargs: Any) -> None:
        self.hidden_size = hidden_size
        self.lstm_unit = BasicLSTMUnit(name, hidden_size, *args, **kwargs)

    def call(self, inputs: Variable, states: Any) -> Any:
        hidden, cell = self.lstm_unit(inputs, *states)
        return hidden, [hidden, cell]

    @property
    def state_shape(self) -> Any:
        return [[self.hidden_size], [self.hidden_size]]


def rnn(
    cell: RNNCell,
    inputs: Any,
    initial_states: Any = None,
    sequence_length: Variable | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """The outputs and the final states. Past a sequence's length, its states stay as they are."""
    if initial_states is None:
        initial_states = cell.get_initial_states(inputs, batch_dim_idx=int(time_major))
    for state in flatten(initial_states):
        state.stop_gradient = False
    inputs = inputs if time_major else map_structure(swap_batch_and_time, inputs)
    step = partial(cell.call, **kwargs)
    outputs, states = masked_rnn(step, inputs, initial_states, sequence_length, is_reverse)
    outputs = outputs if time_major else map_structure(swap_batch_and_time, outputs)
    return outputs, map_structure(lambda steps: steps[0 if is_reverse else -1], states)


def masked_rnn(
    step: Callable[..., Any], inputs: Any, init: Any, lengths: Variable | None, is_reverse: bool
) -> tuple[Any, Any]:
    """The outputs and the states of every step. They and the inputs have the steps first."""

    def turned(x: Variable) -> Variable:
        return reverse(x, 0) if is_reverse else x

    inputs, mask = map_structure(turned, inputs), None
    if lengths is not None:
        steps, dtype = shape(flatten(inputs)[0])[0], flatten(init)[0].dtype
        mask = turned(swap_batch_and_time(sequence_mask(lengths, steps, dtype)))
    loop = StaticRNN()
    with loop.step():
        tokens, old = map_structure(loop.step_input, inputs), map_structure(loop.memory, init)
        outputs, new = step(tokens, map_structure(lambda x: x, old))
        if mask is not None:
            new = map_structure(partial(where_rows, loop.step_input(mask)), new, old)
        map_structure(loop.update_memory, old, new)
        loop.output(*flatten((outputs, new)))
    outputs, states = pack_sequence_as((outputs, new), [*map(turned, flatten(loop()))])
    return outputs, states


def swap_batch_and_time(x: Variable) -> Variable:
    return transpose(x, [1, 0, *range(2, len(x.shape))])


def where_rows(mask: Variable, x: Variable, y: Variable) -> Variable:
    """`x` where the mask, which covers its first axes, is 1, and `y` where it is 0."""
    return elementwise_mul(x, mask, axis=0) + elementwise_mul(y, 1 - mask, axis=0)
