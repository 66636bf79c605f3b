"""Which rule each torch function follows. A function that is in no row is refused.

A name stands for the function of that name in `torch`, `torch.nn.functional` and `torch.special`,
and for the method of `Tensor`, wherever they exist. Those of `torch.linalg` are spelled out.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded._tracing import is_graphing
from unpadded.ragged.ops import (
    composites,
    in_graph,
    indexing,
    joining,
    layers,
    pointwise,
    products,
    reductions,
    shapes,
    steps,
    unknown_lengths,
)
from unpadded.ragged.ops.axes import Function
from unpadded.ragged.ops.refusals import refusal

# Each of these is also known by its in-place name, with a trailing underscore.
_ELEMENTWISE = """
    abs absolute neg negative positive sign sgn signbit copysign reciprocal square sqrt rsqrt
    exp exp2 expm1 log log2 log10 log1p logit expit erf erfc erfcx erfinv lgamma gammaln digamma
    i0 ndtr ndtri log_ndtr entr sinc sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh
    atanh arcsin arccos arctan arctan2 deg2rad rad2deg ceil floor round trunc frac nan_to_num
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    float_power addcmul addcdiv lerp hypot xlogy xlog1py logaddexp logaddexp2 heaviside
    maximum minimum fmax fmin clamp clamp_min clamp_max clip masked_fill
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose
    isnan isinf isfinite isposinf isneginf real imag angle conj complex polar
    logical_not logical_and logical_or logical_xor
    bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    relu relu6 leaky_relu rrelu elu selu celu gelu silu mish sigmoid logsigmoid softplus softsign
    hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink threshold
    dropout alpha_dropout bernoulli
    zeros_like ones_like full_like empty_like rand_like randn_like randint_like
    clone detach contiguous cpu cuda pin_memory float double half bfloat16 long int short byte bool
"""
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def _spelled(pattern: str, names: str) -> str:
    return " ".join(map(pattern.format, names.split()))


_ROWS: list[tuple[str, Function]] = [
    (_ELEMENTWISE, pointwise.pointwise),
    (_spelled("__{0}__ __r{0}__", _ARITHMETIC), pointwise.pointwise),
    (_spelled("__{}__", "neg pos abs invert eq ne lt le gt ge"), pointwise.pointwise),
    (_spelled("{}_", _ELEMENTWISE), pointwise.in_place),
    (_spelled("__i{}__", _ARITHMETIC), pointwise.in_place),
    ("copy_ fill_ zero_ normal_ uniform_ requires_grad_ share_memory_", pointwise.in_place),
    ("normal", pointwise.pointwise),
    ("where", pointwise.where),
    ("to type type_as", pointwise.convert),
    ("equal", pointwise.compare),
    ("allclose", pointwise.compare_aligned),
    ("numel item element_size is_floating_point is_complex is_contiguous", pointwise.on_tokens),
    ("is_pinned is_shared retain_grad record_stream", pointwise.on_tokens),
    ("new_zeros new_ones new_full new_empty new_tensor", pointwise.on_tokens),
    # Along any axis but the batch, with the value that changes nothing.
    ("sum nansum any", partial(reductions.reduce, 0)),
    ("prod all", partial(reductions.reduce, 1)),
    ("logsumexp", partial(reductions.reduce, -math.inf)),
    ("amax", partial(reductions.reduce, "lowest")),
    ("amin", partial(reductions.reduce, "highest")),
    ("max argmax", partial(reductions.extreme, "lowest")),
    ("min argmin", partial(reductions.extreme, "highest")),
    ("mean", reductions.mean),
    ("var", partial(reductions.spread, False)),
    ("std", partial(reductions.spread, True)),
    ("var_mean", partial(composites.with_mean, False)),
    ("std_mean", partial(composites.with_mean, True)),
    ("norm linalg.vector_norm", reductions.norm),
    ("linalg.norm", composites.linalg_norm),
    ("normalize", composites.normalize),
    ("softmax log_softmax logcumsumexp", partial(reductions.along, -math.inf)),
    ("softmin", partial(reductions.along, math.inf)),
    ("cumsum", partial(reductions.along, 0)),
    ("cumprod", partial(reductions.along, 1)),
    ("diff", composites.diff),
    ("select", composites.select),
    ("narrow", composites.narrow),
    ("flip", steps.flip),
    ("gather", steps.gather),
    ("cat concat concatenate", joining.cat),
    ("stack", joining.stack),
    ("__getitem__", indexing.getitem),
    # Along a feature axis, with the position and the default of `dim`.
    ("squeeze unflatten index_select", partial(shapes.on_feature_axis, 0, None)),
    ("cummax cummin median", partial(shapes.on_feature_axis, 0, None)),
    ("sort argsort glu", partial(shapes.on_feature_axis, 0, -1)),
    ("chunk split split_with_sizes tensor_split", partial(shapes.on_feature_axis, 1, 0)),
    ("topk kthvalue", partial(shapes.on_feature_axis, 1, -1)),
    ("scatter scatter_add scatter_reduce", partial(layers.by_index, 0)),
    ("take_along_dim", partial(layers.by_index, 1)),
    ("repeat tile", composites.repeat),
    ("repeat_interleave", partial(shapes.on_feature_axis, 1, None)),
    ("gumbel_softmax", partial(shapes.on_feature_axis, 3, -1)),
    ("unbind", shapes.unbind),
    ("roll", shapes.roll),
    ("unsqueeze", shapes.unsqueeze),
    ("flatten", shapes.flatten),
    ("transpose swapaxes swapdims", shapes.transpose),
    ("movedim moveaxis", shapes.movedim),
    ("permute", shapes.permute),
    ("view reshape", shapes.reshape),
    ("expand", shapes.expand),
    ("expand_as", shapes.expand_as),
    ("matmul __matmul__", products.matmul),
    ("__rmatmul__", products.reflected_matmul),
    ("einsum", products.einsum),
    # Of each token, with the number of feature axes that the function reads.
    ("embedding one_hot", layers.by_id),
    ("isin bucketize", partial(layers.per_token, 0)),
    ("linear", partial(layers.per_token, 1)),
    ("tril triu", partial(layers.per_token, 2)),
    ("layer_norm rms_norm", layers.normalization),
    ("prelu", layers.prelu),
    ("pad", composites.pad),
    ("bilinear", layers.bilinear),
    ("cosine_similarity", layers.cosine_similarity),
    ("pairwise_distance", layers.pairwise_distance),
    ("multilabel_soft_margin_loss multi_margin_loss", partial(layers.vector_loss, 2)),
    ("cosine_embedding_loss triplet_margin_loss", partial(layers.vector_loss, 3)),
    ("cross_entropy nll_loss", layers.class_loss),
    ("mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss", layers.elementwise_loss),
    ("binary_cross_entropy binary_cross_entropy_with_logits", layers.elementwise_loss),
    ("poisson_nll_loss hinge_embedding_loss margin_ranking_loss", layers.elementwise_loss),
    ("gaussian_nll_loss", layers.elementwise_loss),
]


def _functions(name: str) -> list[Function]:
    if name.startswith("linalg."):
        return [getattr(torch.linalg, name.removeprefix("linalg."))]
    namespaces = (torch, Tensor, torch.nn.functional, torch.special)
    return [func for owner in namespaces if callable(func := getattr(owner, name, None))]


RULES: dict[Function, Function] = {
    func: rule for names, rule in _ROWS for name in names.split() for func in _functions(name)
}

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def apply(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the rule of `func`, and puts its name to any error."""
    rule = RULES.get(func)
    if rule is None:
        raise TypeError(refusal(getattr(func, "__name__", repr(func))))
    kwargs = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    try:
        if kwargs.pop("out", None) is not None:
            raise TypeError("out= is not supported. Use the result, or r.copy_(result).")
        level, name = unknown_lengths.level_of(args), func.__name__.strip("_")
        result = NotImplemented
        if level and name in unknown_lengths.RULES:
            result = unknown_lengths.RULES[name](level, *args, **kwargs)
        elif is_graphing():
            result = in_graph.apply(name, args, kwargs)
        return rule(func, *args, **kwargs) if result is NotImplemented else result
    except (TypeError, ValueError, IndexError) as error:
        error.args = (f"{func.__name__.strip('_')} on a Ragged: {error}",)
        raise
