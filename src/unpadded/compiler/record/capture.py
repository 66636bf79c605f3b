"""Handing a step stand-ins for the tensors that it reaches by itself, such as its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from unpadded import _torch

# Given a torch function and its arguments, it calls that function or something in its place.
Interceptor = Callable[[Callable[..., Any], Any, Any], Any]

_intercepting = ContextVar("intercepting", default=False)
is_intercepting = _intercepting.get


@contextmanager
def intercepting(swap: Callable[[Tensor], Tensor], interceptor: Interceptor) -> Iterator[None]:
    """Passes every tensor argument of a torch function through `swap`, before autograd sees it.

    A gradient with respect to a stand-in is a partial derivative. One with respect to the original
    would also count the paths through other captured tensors that were derived from it, and would
    run its hooks.
    """
    mode, token = _Swapping(swap, interceptor), _intercepting.set(True)
    try:
        with (
            _torch.rewriting_function_arguments(mode.swap_all),
            _torch.rewriting_transformed_tensors(mode.swap_all),
            mode,
        ):
            yield
    finally:
        _intercepting.reset(token)


def call_unchanged(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Swapping(TorchFunctionMode):
    def __init__(self, swap: Callable[[Tensor], Tensor], interceptor: Interceptor) -> None:
        super().__init__()
        self._swap, self._interceptor = swap, interceptor

    def swap_all(self, value: Any) -> Any:
        with _torch.without_function_modes():
            return map_tensors(self._swap_one, value)

    def _swap_one(self, tensor: Tensor) -> Tensor:
        # What a transform holds was swapped on its way in.
        return tensor if _torch.is_wrapped(tensor) else self._swap(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._interceptor(func, self.swap_all(args), self.swap_all(kwargs) if kwargs else {})


def map_arguments(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each value of a `kind` in the arguments or results of an op."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_arguments(kind, function, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(kind, function, item) for key, item in value.items()}
    return value


map_tensors = partial(map_arguments, Tensor)


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, (tuple, list, dict)):
        return [value] if isinstance(value, Tensor) else []
    tensors = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, (tuple, list, dict)):
            tensors += tensors_in(item)
    return tensors
