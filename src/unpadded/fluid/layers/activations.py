"""Functions of each element, and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import apply
from unpadded.fluid.op_types import BY_NAME, defines
from unpadded.fluid.variable import Variable

Function = Callable[[Tensor], Tensor]


class _Unary(Protocol):
    def __call__(self, x: Variable, name: str | None = None) -> Variable: ...


def _unary(type: str, function: Function) -> _Unary:
    defines(f"{type}: X -> Out")(function)

    def layer(x: Variable, name: str | None = None) -> Variable:
        return apply(function, x, name=name)

    layer.__name__ = layer.__qualname__ = type
    return layer


def _round_half_away(x: Tensor) -> Tensor:
    return torch.where((x - x.trunc()).abs() == 0.5, x + 0.5 * x.sign(), x.round())


abs = _unary("abs", torch.abs)
ceil = _unary("ceil", torch.ceil)
cos = _unary("cos", torch.cos)
erf = _unary("erf", torch.erf)
exp = _unary("exp", torch.exp)
floor = _unary("floor", torch.floor)
log = _unary("log", torch.log)
logsigmoid = _unary("logsigmoid", F.logsigmoid)
reciprocal = _unary("reciprocal", torch.reciprocal)
relu = _unary("relu", torch.relu)
round = _unary("round", _round_half_away)
rsqrt = _unary("rsqrt", torch.rsqrt)
sigmoid = _unary("sigmoid", torch.sigmoid)
sign = _unary("sign", torch.sign)
sin = _unary("sin", torch.sin)
softplus = _unary("softplus", F.softplus)
softsign = _unary("softsign", F.softsign)
sqrt = _unary("sqrt", torch.sqrt)
square = _unary("square", torch.square)
tanh = _unary("tanh", torch.tanh)
tanh_shrink = _unary("tanh_shrink", F.tanhshrink)

_leaky_relu = defines("leaky_relu: X -> Out")(lambda x, *, alpha=0.02: F.leaky_relu(x, alpha))
_elu = defines("elu: X -> Out")(lambda x, *, alpha=1.0: F.elu(x, alpha))
_gelu = defines("gelu: X -> Out")(
    lambda x, *, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none")
)
_relu6 = defines("relu6: X -> Out")(lambda x, *, threshold=6.0: F.hardtanh(x, 0.0, threshold))
_brelu = defines("brelu: X -> Out")(lambda x, *, t_min=0.0, t_max=24.0: F.hardtanh(x, t_min, t_max))
_hard_sigmoid = defines("hard_sigmoid: X -> Out")(
    lambda x, *, slope=0.2, offset=0.5: F.hardtanh(slope * x + offset, 0.0, 1.0)
)
_swish = defines("swish: X -> Out")(lambda x, *, beta=1.0: x * torch.sigmoid(beta * x))
_stanh = defines("stanh: X -> Out")(
    lambda x, *, scale_a=0.67, scale_b=1.7159: scale_b * torch.tanh(scale_a * x)
)
_thresholded_relu = defines("thresholded_relu: X -> Out")(
    lambda x, *, threshold=1.0: F.threshold(x, threshold, 0.0)
)
_softmax = defines("softmax: X -> Out")(lambda x, *, axis=-1: x.softmax(axis))
_log_softmax = defines("log_softmax: X -> Out")(lambda x, *, axis=-1: x.log_softmax(axis))


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    return apply(_leaky_relu, x, name=name, alpha=alpha)


def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    return apply(_elu, x, name=name, alpha=alpha)


def gelu(x: Variable, approximate: bool = False) -> Variable:
    return apply(_gelu, x, approximate=approximate)


def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    return apply(_relu6, x, name=name, threshold=threshold)


def brelu(
    x: Variable, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None
) -> Variable:
    return apply(_brelu, x, name=name, t_min=t_min, t_max=t_max)


def hard_sigmoid(
    x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Variable:
    return apply(_hard_sigmoid, x, name=name, slope=slope, offset=offset)


def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    return apply(_swish, x, name=name, beta=beta)


def stanh(
    x: Variable, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Variable:
    return apply(_stanh, x, name=name, scale_a=scale_a, scale_b=scale_b)


def thresholded_relu(x: Variable, threshold: float = 1.0) -> Variable:
    return apply(_thresholded_relu, x, threshold=threshold)


def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    return apply(_softmax, input, name=name, axis=axis)


def log_softmax(input: Variable, axis: int | None = None, *, name: str | None = None) -> Variable:
    return apply(_log_softmax, input, name=name, axis=-1 if axis is None else axis)


def activate(x: Variable, act: str | None) -> Variable:
    """What a layer's `act` does to its result. As in Paddle, it names an operator of one input."""
    if act is None:
        return x
    op_type = BY_NAME.get(act)
    if op_type is None or [slot.name for slot in op_type.inputs + op_type.outputs] != ["X", "Out"]:
        raise ValueError(
            f"act must be None or an activation, such as relu, sigmoid, softmax or tanh, but is "
            f"{act!r}."
        )
    return apply(op_type.kernel, x)
