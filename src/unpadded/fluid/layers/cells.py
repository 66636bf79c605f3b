"""GRU and LSTM, as single steps and as whole layers, with Paddle's weight layouts."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unpadded.fluid import unique_name
from unpadded.fluid.building import Layer
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.errors import EnforceNotMet
from unpadded.fluid.explaining import run_scan
from unpadded.fluid.initializer import Constant
from unpadded.fluid.layers.arithmetic import check_same_rows
from unpadded.fluid.layers.basics import concat
from unpadded.fluid.layers.dense import fc
from unpadded.fluid.op_types import defines
from unpadded.fluid.operators import Kernel
from unpadded.fluid.param_attr import Attr, as_param_attr, bias, weight
from unpadded.fluid.values import Value, levels_of, rows_of, sequences
from unpadded.fluid.variable import Spec, Variable
from unpadded.ragged import Ragged

Function = Callable[[Tensor], Tensor]

_FUNCTIONS: dict[str, Function] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "identity": torch.clone,
}


def gru_unit(
    input: Variable,
    hidden: Variable,
    size: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> list[Variable]:
    """One step on an input of `size`, three times the hidden width.

    Returns the new hidden state, the old one times the reset gate, and the three gates.
    """
    if _functions(activation, gate_activation) != (torch.tanh, torch.sigmoid):
        warnings.warn(
            "gru_unit ignores activation and gate_activation, as Paddle 1.8 did: weights trained "
            "there need tanh and sigmoid. dynamic_gru takes other activations.",
            stacklevel=2,
        )
    layer = Layer("gru_unit")
    x, width = layer.variable(input), size // 3
    _check_width(layer, x, 3 * width)
    weights = weight(layer, param_attr, [width, 3 * width], x.dtype)
    offset = bias(layer, bias_attr, [1, 3 * width], x.dtype)
    return layer.emit(_gru_unit, [x, hidden, weights, offset], {"origin_mode": origin_mode})


@defines(
    "gru_unit: Input HiddenPrev Weight Bias? -> Hidden ResetHiddenPrev Gate",
    "drop",
    activation=(2,),
    gate_activation=(1,),
)
def _gru_unit(
    x: Tensor, h: Tensor, weights: Tensor, offset: Tensor | None, *, origin_mode: bool = False
) -> tuple[Tensor, ...]:
    check_same_rows(x, h)
    fresh, reset, gates = _gru(x, h, weights, offset, origin_mode, torch.sigmoid, torch.tanh)
    return fresh, reset, torch.cat(gates, 1)


def _gru(
    x: Tensor,
    h: Tensor,
    weights: Tensor,
    offset: Tensor | None,
    origin_mode: bool,
    gate: Function,
    squash: Function,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    # Declared as [D, 3D], the weight is stored as a [D, 2D] matrix and then a [D, D] one.
    width, flat = len(weights), weights.flatten()
    for_gates, for_candidate = flat[: 2 * width * width], flat[2 * width * width :]
    x = x if offset is None else x + offset
    gates = gate(x[:, : 2 * width] + h @ for_gates.view(width, 2 * width))
    update, reset = gates[:, :width], gates[:, width:] * h
    candidate = squash(x[:, 2 * width :] + reset @ for_candidate.view(width, width))
    start, end = (candidate, h) if origin_mode else (h, candidate)
    return start + update * (end - start), reset, (gates, candidate)


def lstm_unit(
    x_t: Variable,
    hidden_t_prev: Variable,
    cell_t_prev: Variable,
    forget_bias: float = 0.0,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> list[Variable]:
    """One step, with gates in the order i, f, o, g. Returns the hidden state and the cell."""
    layer = Layer("lstm_unit", name)
    x, h, c = (layer.variable(given) for given in (x_t, hidden_t_prev, cell_t_prev))
    if {len(x.shape), len(h.shape), len(c.shape)} != {2} or h.shape[1] != c.shape[1]:
        raise ValueError(
            f"lstm_unit takes three matrices, the last two of one width, but has {x}, {h} and {c}."
        )
    gates = fc(concat([x, h], 1), 4 * h.shape[1], param_attr=param_attr, bias_attr=bias_attr)
    return layer.emit(_lstm_unit, [gates, c], {"forget_bias": forget_bias})


@defines("lstm_unit: X C_prev -> H C", "drop")
def _lstm_unit(gates: Tensor, c: Tensor, *, forget_bias: float = 0.0) -> tuple[Tensor, Tensor]:
    check_same_rows(gates, c)
    i, f, o, g = gates.chunk(4, 1)
    c = torch.sigmoid(f + forget_bias if forget_bias else f) * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def dynamic_gru(
    input: Variable,
    size: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Variable | None = None,
    origin_mode: bool = False,
) -> Variable:
    """A GRU of hidden width `size`, over an input that is already projected to `3 * size`."""
    layer = Layer("dynamic_gru", unique_name.generate("gru"))
    x = layer.variable(input)
    _check_width(layer, x, 3 * size)
    _functions(gate_activation, candidate_activation)
    weights = weight(layer, param_attr, [size, 3 * size], x.dtype)
    offset = bias(layer, bias_attr, [1, 3 * size], x.dtype)
    attrs = {
        "gate_activation": gate_activation,
        "activation": candidate_activation,
        "is_reverse": is_reverse,
        "origin_mode": origin_mode,
        "label": layer.name,
    }
    return layer.emit(_scan_gru, [x, h_0, weights, offset], attrs, specs=[_like(x, size)])[0]


@defines(
    "gru: Input H0? Weight Bias? -> Hidden; BatchGate BatchResetHiddenPrev BatchHidden", "read"
)
def _scan_gru(
    value: Value,
    h_0: Value | None,
    weights: Tensor,
    offset: Tensor | None,
    *,
    gate_activation: str = "sigmoid",
    activation: str = "tanh",
    is_reverse: bool = False,
    origin_mode: bool = False,
    label: str = "",
) -> Any:
    gate, squash = _functions(gate_activation, activation)

    def dynamic_gru(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = _gru(x, h, weights, offset, origin_mode, gate, squash)[0]
        return h, h

    xs = sequences(value)
    return run_scan(label, dynamic_gru, xs, _start(xs, h_0, len(weights)), reverse=is_reverse)


def dynamic_lstm(
    input: Variable,
    size: int,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: DType = "float32",
    name: str | None = None,
) -> list[Variable]:
    """An LSTM over an input that is already projected to `size`, four times the hidden width.

    The gates are in the order g, i, f, o. Returns the hidden states and the cells.
    """
    layer = Layer("dynamic_lstm", name or unique_name.generate("lstm"))
    width, kind = size // 4, as_dtype(dtype)
    weights = weight(layer, param_attr, [width, 4 * width], kind)
    activations = (gate_activation, cell_activation, candidate_activation)
    inputs = [input, h_0, c_0]
    return _emit_lstm(layer, inputs, [weights], bias_attr, activations, use_peepholes, is_reverse)


def dynamic_lstmp(
    input: Variable,
    size: int,
    proj_size: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    dtype: DType = "float32",
    name: str | None = None,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
) -> list[Variable]:
    """`dynamic_lstm` whose hidden state is projected. Returns the projections and the cells.

    If `param_attr` names the recurrent weight `w`, the projection's is `w_proj`.
    """
    layer = Layer("dynamic_lstmp", name or unique_name.generate("lstmp"))
    width, kind, attr = size // 4, as_dtype(dtype), as_param_attr(param_attr)
    weights = weight(layer, attr, [proj_size, 4 * width], kind)
    attr = dataclasses.replace(attr, name=attr.name and f"{attr.name}_proj")
    projection = weight(layer, attr, [width, proj_size], kind)
    _functions(proj_activation)
    if proj_activation not in ("identity", cell_activation):
        warnings.warn(
            f"dynamic_lstmp applies {cell_activation} to the projection and not {proj_activation}, "
            "as Paddle 1.8 did: any proj_activation but identity means cell_activation.",
            stacklevel=2,
        )
    return _emit_lstm(
        layer,
        [input, h_0, c_0],
        [weights, projection],
        bias_attr,
        (gate_activation, cell_activation, candidate_activation),
        use_peepholes,
        is_reverse,
        proj_activation=proj_activation,
        cell_clip=cell_clip or 0.0,
        proj_clip=proj_clip or 0.0,
    )


def _emit_lstm(
    layer: Layer,
    inputs: list[Variable | None],
    weights: list[Variable],  # the recurrent one, and the projection if there is one
    bias_attr: Attr,
    activations: tuple[str, str, str],
    use_peepholes: bool,
    is_reverse: bool,
    **attrs: Any,
) -> list[Variable]:
    _functions(*activations)
    x, recurrent = layer.variable(inputs[0]), weights[0]
    width = recurrent.shape[1] // 4
    _check_width(layer, x, 4 * width)
    shape = [1, (7 if use_peepholes else 4) * width]
    offset = weight(layer, bias_attr, shape, recurrent.dtype, Constant(), "b")
    names = ("gate_activation", "cell_activation", "candidate_activation")
    attrs.update(zip(names, activations, strict=True))
    attrs.update(use_peepholes=use_peepholes, is_reverse=is_reverse, label=layer.name)
    kernel: Kernel = _scan_lstmp if weights[1:] else _scan_lstm
    specs = [_like(x, recurrent.shape[0]), _like(x, width)]
    return layer.emit(kernel, [*inputs, offset, *weights], attrs, specs=specs)


@defines(
    "lstmp: Input H0? C0? Bias Weight ProjWeight -> Projection Cell;"
    " BatchGate BatchCellPreAct BatchHidden",
    "read",
)
def _scan_lstmp(
    value: Value,
    h_0: Value | None,
    c_0: Value | None,
    offset: Tensor,
    weights: Tensor,
    projection: Tensor | None = None,
    *,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    use_peepholes: bool = True,
    is_reverse: bool = False,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    label: str = "",
) -> Any:
    gate, squash_cell, squash = _functions(gate_activation, cell_activation, candidate_activation)
    squash_projection = torch.clone if proj_activation == "identity" else squash_cell
    width = weights.shape[1] // 4

    def dynamic_lstm(x: Tensor, state: tuple[Tensor, Tensor]) -> Any:
        h, c = state
        g, i, f, o = (x + offset[:, : 4 * width] + h @ weights).chunk(4, 1)
        peepholes = offset[:, 4 * width :].split(width, 1)
        if use_peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[1] * c
        c = _clipped(gate(f) * c + gate(i) * squash(g), cell_clip)
        h = gate(o + peepholes[2] * c if use_peepholes else o) * squash_cell(c)
        if projection is not None:
            h = _clipped(squash_projection(h @ projection), proj_clip)
        return (h, c), (h, c)

    xs = sequences(value)
    init = _start(xs, h_0, len(weights)), _start(xs, c_0, width)
    return run_scan(label, dynamic_lstm, xs, init, reverse=is_reverse)


@defines("lstm: Input H0? C0? Bias Weight -> Hidden Cell; BatchGate BatchCellPreAct", "read")
def _scan_lstm(*values: Any, **attrs: Any) -> Any:
    return _scan_lstmp(*values, **attrs)


_scan_lstm.__kwdefaults__ = _scan_lstmp.__kwdefaults__


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    return x.clamp(-limit, limit) if limit else x


def _start(xs: Ragged, given: Value | None, width: int) -> Tensor:
    shape = (len(levels_of(xs)[-1]), width)
    if given is None:
        return xs.flat_values.new_zeros(shape)
    if rows_of(given).shape != shape:
        raise ValueError(f"An initial state must be {list(shape)}, with a row for each sequence.")
    return rows_of(given)


def _like(x: Variable, width: int) -> Spec:
    return Spec((x.shape[0], width), x.dtype, max(x.lod_level, 1))


def _check_width(layer: Layer, x: Variable, width: int) -> None:
    if not x.spec.admits((-1, width)):
        raise EnforceNotMet(
            f"The input is {x}, but must have width {width}, for all the gates. Project it with "
            f"fc first.\nIn {layer.type}, built at {layer.origin}"
        )


def _functions(*names: str) -> tuple[Function, ...]:
    for name in names:
        if name not in _FUNCTIONS:
            raise ValueError(f"An activation must be one of {', '.join(_FUNCTIONS)}, not {name!r}.")
    return tuple(_FUNCTIONS[name] for name in names)
