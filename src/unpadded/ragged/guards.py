"""Errors where torch would take a `Ragged` for a constant, and go on with a wrong result.

Reentrant checkpointing and `DataParallel` look for tensors with `isinstance`, and call nothing of
any other argument. So each gets a check in front of it, which does nothing without a `Ragged`.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel
from torch.utils.checkpoint import CheckpointFunction

from unpadded._tree import flatten
from unpadded.ragged.container import Ragged

_LOSES_GRADIENTS = (
    "torch.utils.checkpoint would lose gradients here: in its reentrant form it follows only "
    "tensors, and not the Ragged that this function {}. Pass use_reentrant=False."
)
_NOT_PARALLEL = (
    "DataParallel splits and joins only tensors, so it cannot {}. Use DistributedDataParallel, or "
    "pass padded tensors and lengths, and keep each Ragged inside the model."
)


def _checkpoint(cls: Any, *given: Any, **options: Any) -> Any:
    apply = partial(super(CheckpointFunction, cls).apply, *given, **options)
    if cls is not CheckpointFunction or not torch.is_grad_enabled():
        return apply()
    function, _keeps_random_state, *args = given
    if any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        result = apply()
        if any(isinstance(leaf, Ragged) and _is_cut_off(leaf) for leaf in _made(result, args)):
            raise RuntimeError(_LOSES_GRADIENTS.format("returns"))
        return result
    if not _raggeds(args):
        return apply()
    # torch would never run it again. A plain call has the same values, and shows any loss.
    result = function(*args)
    if any(leaf.requires_grad for leaf in _made(result, args)):
        raise RuntimeError(_LOSES_GRADIENTS.format("takes"))
    return result


def _made(result: Any, args: Any) -> list[Tensor | Ragged]:
    """The tensors and Raggeds of `result` that are not arguments handed back."""
    given = set(map(id, flatten(args)[0]))
    leaves = (leaf for leaf in flatten(result)[0] if id(leaf) not in given)
    return [leaf for leaf in leaves if isinstance(leaf, (Tensor, Ragged))]


def _is_cut_off(ragged: Ragged) -> bool:
    return (ragged.dtype.is_floating_point or ragged.dtype.is_complex) and not ragged.requires_grad


def _raggeds(tree: Any) -> list[Ragged]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Ragged)]


def _for_tensors(method: Callable[..., Any], action: str) -> Callable[..., Any]:
    @wraps(method)
    def checked(self: DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
        if len(self.device_ids) > 1 and _raggeds((args, kwargs)):
            raise TypeError(_NOT_PARALLEL.format(action))
        return method(self, *args, **kwargs)

    return checked


for _owner, _name, _guard in (
    (CheckpointFunction, "apply", classmethod(_checkpoint)),
    (DataParallel, "scatter", _for_tensors(DataParallel.scatter, "share a Ragged among devices")),
    (DataParallel, "gather", _for_tensors(DataParallel.gather, "join the devices' Raggeds")),
):
    setattr(_owner, _name, _guard)
