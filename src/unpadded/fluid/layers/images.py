"""The layers that turn an image into a sequence. Images are `[batch, channels, height, width]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.errors import refuse
from unpadded.fluid.initializer import Constant, Normal
from unpadded.fluid.layers.activations import activate
from unpadded.fluid.layers.arithmetic import elementwise_add
from unpadded.fluid.op_types import defines
from unpadded.fluid.param_attr import Attr, ParamAttr, bias, weight
from unpadded.fluid.values import Value, nest, rows_of, with_rows
from unpadded.fluid.variable import Variable

Pair = int | Sequence[int]
_CHANNELS_FIRST = ("NCHW", "AnyLayout")


def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    refuse("conv2d", data_format=data_format != "NCHW")
    layer, window, groups = Layer("conv2d", name), _pair(filter_size), groups or 1
    x = layer.variable(input)
    start = Normal(0.0, math.sqrt(2 / abs(x.shape[1] * math.prod(window))))
    filters = weight(
        layer, param_attr, [num_filters, x.shape[1] // groups, *window], x.dtype, start
    )
    attrs = {"strides": _pair(stride), "paddings": _pair(padding), "dilations": _pair(dilation)}
    (y,) = layer.emit(_convolve, [x, filters], {**attrs, "groups": groups})
    offset = bias(layer, bias_attr, [num_filters], x.dtype)
    return activate(y if offset is None else elementwise_add(y, offset, axis=1), act)


@defines(
    "conv2d depthwise_conv2d: Input Filter -> Output",
    data_format=_CHANNELS_FIRST,
    padding_algorithm=("EXPLICIT",),
)
def _convolve(
    x: Tensor,
    filters: Tensor,
    *,
    strides: tuple[int, ...] = (1, 1),
    paddings: tuple[int, ...] = (0, 0),
    dilations: tuple[int, ...] = (1, 1),
    groups: int = 1,
) -> Tensor:
    return F.conv2d(x, filters, None, strides, paddings, dilations, groups)


def pool2d(
    input: Variable,
    pool_size: Pair = -1,
    pool_type: str = "max",
    pool_stride: Pair = 1,
    pool_padding: Pair = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    refuse("pool2d", data_format=data_format != "NCHW")
    if pool_type not in ("max", "avg"):
        raise ValueError(f"pool_type must be 'max' or 'avg', but is {pool_type!r}.")
    return apply(
        _pool,
        input,
        name=name,
        pooling_type=pool_type,
        ksize=_pair(pool_size),
        strides=_pair(pool_stride),
        paddings=_pair(pool_padding),
        global_pooling=global_pooling,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
    )


@defines(
    "pool2d: X -> Out",
    pooling_type=("max", "avg"),
    adaptive=(False,),
    data_format=_CHANNELS_FIRST,
    padding_algorithm=("EXPLICIT",),
)
def _pool(
    x: Tensor,
    *,
    pooling_type: str = "max",
    ksize: tuple[int, ...] = (),
    strides: tuple[int, ...] = (1, 1),
    paddings: tuple[int, ...] = (0, 0),
    global_pooling: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> Tensor:
    if global_pooling:
        ksize, paddings = x.shape[2:], (0, 0)
    if pooling_type == "max":
        return F.max_pool2d(x, ksize, strides, paddings, ceil_mode=ceil_mode)
    return F.avg_pool2d(
        x, ksize, strides, paddings, ceil_mode, False, None if exclusive else math.prod(ksize)
    )


def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """Unlike torch's, the moving variance is biased, and `momentum` weighs the old value."""
    refuse("batch_norm", data_layout=data_layout != "NCHW")
    layer = Layer("batch_norm", name)
    x = layer.variable(input)
    shape, is_averaged = x.shape[1:2], do_model_average_for_mean_and_var
    gain = weight(layer, param_attr, shape, x.dtype, Constant(1.0))
    offset = weight(layer, bias_attr, shape, x.dtype, Constant(), "b")
    moments = [
        weight(
            layer,
            ParamAttr(given, Constant(start), trainable=False, do_model_average=is_averaged),
            shape,
            x.dtype,
        )
        for given, start in ((moving_mean_name, 0.0), (moving_variance_name, 1.0))
    ]
    attrs = {"momentum": momentum, "epsilon": epsilon, "is_test": is_test}
    attrs["use_global_stats"] = use_global_stats
    y = layer.new_variable(x.spec)
    layer.emit(_normalize, [x, gain, offset, *moments], attrs, into=[y, *moments])
    return activate(y, act)


@defines(
    "batch_norm: X Scale Bias Mean Variance -> Y MeanOut VarianceOut; SavedMean SavedVariance",
    "read",
    data_layout=_CHANNELS_FIRST,
)
def _normalize(
    value: Value,
    gain: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_test: bool = False,
    use_global_stats: bool = False,
) -> tuple[Value, ...]:
    x, moving = rows_of(value), (mean.detach(), variance.detach())
    if is_test or use_global_stats:
        return with_rows(value, F.batch_norm(x, *moving, gain, offset, eps=epsilon)), mean, variance
    spread, center = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
    # In place, so that the module of `to_module` sees it too.
    moving[0].lerp_(center, 1 - momentum)
    moving[1].lerp_(spread, 1 - momentum)
    y = torch.batch_norm(x, gain, offset, None, None, True, 0.0, epsilon, True)
    return with_rows(value, y), mean, variance


def im2sequence(
    input: Variable,
    filter_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    input_image_size: None = None,
    out_stride: Pair = 1,
    name: str | None = None,
) -> Variable:
    """A sequence for each image, and a token for each window. `padding`: up, left, down, right."""
    refuse("im2sequence", input_image_size=input_image_size is not None)
    paddings = (_pair(padding) * 2)[:4]
    return apply(
        _windows,
        input,
        name=name,
        kernels=_pair(filter_size),
        strides=_pair(stride),
        paddings=paddings,
    )


@defines("im2sequence: X -> Out", "drop")
def _windows(
    x: Tensor,
    *,
    kernels: tuple[int, ...] = (),
    strides: tuple[int, ...] = (1, 1),
    paddings: tuple[int, ...] = (0, 0, 0, 0),
) -> Value:
    up, left, down, right = paddings
    windows = F.unfold(F.pad(x, (left, right, up, down)), kernels, stride=strides).mT
    return nest(windows.flatten(0, 1), [torch.arange(len(x) + 1) * windows.shape[1]])


def _pair(given: Pair) -> tuple[int, ...]:
    if isinstance(given, str):
        raise NotImplementedError(f"unpadded.fluid takes padding as numbers, not as {given!r}.")
    return (given, given) if isinstance(given, int) else tuple(given)
