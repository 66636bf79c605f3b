"""Random ops, in terms of uniform numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import Op, op_name
from unpadded.compiler.refusal import Refusal

# Gives fresh numbers strictly between 0 and 1, of a shape, in float32 or float64.
Draw = Callable[[torch.Size, torch.dtype], Tensor]


@functools.cache
def is_random(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def run_random(
    op: Op,
    draw: Draw,
    args: Any,
    kwargs: dict[str, Any],
    note_check: Callable[[Tensor], None] = lambda failures: None,
) -> Any:
    """What `op` would do, but with the numbers of `draw`. torch's generator is left alone.

    `note_check` is told where torch would have refused the parameters.
    """
    name = op_name(op)
    if kwargs.get("generator") is not None:
        raise Refusal("draws from a generator of its own", "Use torch's default generator")
    if name == "native_dropout":
        x, p, is_training = args
        kept = _Sampler(draw, x).uniform() >= (0 if is_training is False else p)
        scale = 1 if is_training is False else 1 / (1 - p) if isinstance(p, Tensor) or p < 1 else 0
        return x * kept * scale, kept
    if name == "multinomial" and "out" not in kwargs:
        weights = args[0]
        is_valid = ((weights >= 0) & (weights < math.inf)).all(-1) & (weights > 0).any(-1)
        note_check(~is_valid)
        return _multinomial(draw, *args)
    family = name.removesuffix("_").removesuffix("_like")
    if family not in _FAMILIES or "out" in kwargs:
        raise Refusal(f"draws random numbers with {name}", "Build them from torch.rand")
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    options = {key: kwargs[key] for key in ("dtype", "device") if kwargs.get(key) is not None}
    if name.endswith(("_", "_like")) or name == "bernoulli":
        like = args[0] if name.endswith("_") else torch.empty_like(args[0], **options)
        parameters = args[1:] if name != "bernoulli" else args[-1:]
    elif tensors:
        like, parameters = torch.empty_like(torch.broadcast_tensors(*tensors)[0]), args
    else:
        like, parameters = torch.empty(args[-1], **options), args[:-1]
    if like.is_complex():  # whose two parts are drawn apart, and share a normal's variance
        pairs = torch.view_as_real(like)
        if family in ("randn", "normal"):
            mean, std = (list(parameters) + [0, 1][len(parameters) :])[:2]
            family, parameters = "normal", (mean, std * math.sqrt(0.5))
        pairs.copy_(_FAMILIES[family](_Sampler(draw, pairs), *parameters))
        return like
    return like.copy_(_FAMILIES[family](_Sampler(draw, like), *parameters))


def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """A race: each class arrives after an exponential time, at a rate that is its weight."""
    if weights.dim() not in (1, 2) or count < 1 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(f"multinomial cannot draw {count} from shape {list(weights.shape)}.")
    is_one_race = count > 1 and not replacement
    if not is_one_race:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / -_Sampler(draw, weights).uniform().log()
    return speeds.topk(count).indices if is_one_race else speeds.argmax(-1)


class _Sampler:
    def __init__(self, draw: Draw, like: Tensor) -> None:
        self._draw, self._shape = draw, like.shape
        is_narrow = like.is_floating_point() and like.dtype is not torch.float64
        self._dtype = torch.float32 if is_narrow else torch.float64

    def uniform(self, low: float = 0, high: float = 1) -> Tensor:
        unit = self._draw(self._shape, self._dtype)
        is_unit = type(low) is type(high) is int and (low, high) == (0, 1)
        return unit if is_unit else unit * (high - low) + low

    def normal(self, mean: Any = 0, std: Any = 1) -> Tensor:
        radius = (-2 * self.uniform().log()).sqrt()
        sample: Tensor = radius * self.uniform(0, math.pi).cos() * std + mean
        return sample

    def cauchy(self, median: float = 0, scale: float = 1) -> Tensor:
        return self.uniform(-math.pi / 2, math.pi / 2).tan() * scale + median

    def integer(self, *bounds: int) -> Tensor:
        low, high = (0, *bounds)[-2:]
        return (self._draw(self._shape, torch.float64) * (high - low)).long() + low


_FAMILIES: dict[str, Callable[..., Tensor]] = {
    "rand": _Sampler.uniform,
    "uniform": _Sampler.uniform,
    "randn": _Sampler.normal,
    "normal": _Sampler.normal,
    "randint": _Sampler.integer,
    "bernoulli": lambda sampler, p=0.5: sampler.uniform() < p,
    "exponential": lambda sampler, rate=1: -sampler.uniform().log() / rate,
    "cauchy": _Sampler.cauchy,
    "log_normal": lambda sampler, mean=1, std=2: sampler.normal(mean, std).exp(),
}
