"""Common combinations of layers."""

from __future__ import annotations

from unpadded.fluid import layers
from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.layers.images import Pair
from unpadded.fluid.param_attr import Attr
from unpadded.fluid.variable import Variable


def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: Attr = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Attr = None,
) -> Variable:
    features = layers.sequence_conv(
        input, num_filters, filter_size, param_attr=param_attr, bias_attr=bias_attr, act=act
    )
    return layers.sequence_pool(features, pool_type)


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    pool_size: Pair,
    pool_stride: Pair,
    pool_padding: Pair = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Pair = 1,
    conv_padding: Pair = 0,
    conv_dilation: Pair = 1,
    conv_groups: int = 1,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    geometry = conv_stride, conv_padding, conv_dilation, conv_groups
    maps = layers.conv2d(input, num_filters, filter_size, *geometry, param_attr, bias_attr, act=act)
    return layers.pool2d(maps, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def glu(input: Variable, dim: int = -1) -> Variable:
    values, gates = layers.split(input, 2, dim)
    return values * layers.sigmoid(gates)


__getattr__ = unsupported_names(__name__)
