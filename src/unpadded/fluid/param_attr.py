"""Declaring parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from unpadded.fluid import unique_name
from unpadded.fluid.building import Layer, initialize
from unpadded.fluid.clip import GradientClipBase
from unpadded.fluid.errors import EnforceNotMet
from unpadded.fluid.initializer import Constant, Initializer, Xavier
from unpadded.fluid.regularizer import WeightDecayRegularizer
from unpadded.fluid.variable import Parameter, Spec


@dataclass
class ParamAttr:
    """How a layer makes a parameter. Layers that give the same `name` share one.

    `learning_rate` multiplies the optimizer's, and `regularizer` replaces the optimizer's.
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: WeightDecayRegularizer | None = None
    trainable: bool = True
    do_model_average: bool = True
    gradient_clip: GradientClipBase | None = field(default=None, kw_only=True)  # until Paddle 1.7


Attr: TypeAlias = ParamAttr | str | Initializer | WeightDecayRegularizer | bool | None


def as_param_attr(given: Attr) -> ParamAttr:
    if isinstance(given, ParamAttr):
        return given
    if isinstance(given, str):
        return ParamAttr(given)
    if isinstance(given, Initializer):
        return ParamAttr(initializer=given)
    if isinstance(given, WeightDecayRegularizer):
        return ParamAttr(regularizer=given)
    if given is None or given is True:
        return ParamAttr()
    raise TypeError(
        f"A parameter is described by a ParamAttr, a name or an initializer, not by {given!r}."
    )


def weight(
    layer: Layer,
    given: Attr,
    shape: Sequence[int],
    dtype: torch.dtype,
    default: Initializer | None = None,
    kind: str = "w",
) -> Parameter:
    attr, spec = as_param_attr(given), Spec(tuple(map(int, shape)), dtype)
    name = attr.name or unique_name.generate(f"{layer.name}.{kind}")
    block = layer.block.program.global_block()
    where = f"\nIn {layer.type}, built at {layer.origin}"
    if min(spec.shape, default=0) <= 0:
        raise EnforceNotMet(
            f"{name} would be {spec}. Every size of a parameter must be known and positive: "
            f"declare the input's width, or set it with reshape.{where}"
        )
    if block.has_var(name):
        shared = block.var(name)
        if not isinstance(shared, Parameter) or shared.spec != spec:
            raise EnforceNotMet(
                f"{name} is needed as a parameter of {spec}, but the name belongs to {shared}. "
                f"Give one of them another name.{where}"
            )
        return shared
    parameter = block.add(Parameter(block, name, spec))
    parameter.trainable, parameter.regularizer = attr.trainable, attr.regularizer
    parameter.do_model_average = attr.do_model_average is not False
    parameter.gradient_clip_attr = attr.gradient_clip
    parameter.optimize_attr["learning_rate"] = attr.learning_rate
    fallback = Xavier() if dtype.is_floating_point else Constant()
    initialize(parameter, attr.initializer or default or fallback)
    return parameter


def bias(layer: Layer, given: Attr, shape: Sequence[int], dtype: torch.dtype) -> Parameter | None:
    return None if given is False else weight(layer, given, shape, dtype, Constant(), "b")
