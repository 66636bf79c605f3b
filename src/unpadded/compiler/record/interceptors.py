"""The torch functions that are not recorded as the ops that they run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from unpadded.compiler import lower
from unpadded.compiler.ir import Rate, build
from unpadded.compiler.record.matrix_functions import MATRIX_FUNCTIONS, record_matrix_function
from unpadded.compiler.record.observer import Observer, reads_a_value
from unpadded.compiler.refusal import Refusal

_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.apply_)
# Torch reads the tensors in a list as numbers, and hides that from the recorder.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)
_NUMBERS = (Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__)
_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
_GET_GRAD = inspect.getattr_static(Tensor, "grad").__get__
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__


def intercept(observer: Observer, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if function not in _REPLACEMENTS:
        return function(*args, **kwargs)
    with observer.noting_refusals():
        return _REPLACEMENTS[function](observer, function, *args, **kwargs)


def _export(
    observer: Observer, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not _is_constant(observer, tensor):
        action = f"takes a tensor's values out of torch, with {method.__name__}"
        raise Refusal(action, "Use torch ops")
    with observer.pausing():
        exported = method(tensor, *args, **kwargs)
        if exported is tensor:
            observer.declare(tensor, build.literal(tensor))
        return exported


def _construct(observer: Observer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    data = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, (list, tuple))), ())
    if _is_constant(observer, data):
        return function(*args, **kwargs)
    with observer.pausing():
        result, items = function(*args, **kwargs), _flattened(data)
        if len(items) != result.numel():
            raise reads_a_value()
        observer.note_filled(result, items)
    return result


def _subscript(
    observer: Observer, method: Callable[..., Any], tensor: Tensor, key: Any, *value: Any
) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if not _is_constant(observer, [part for part in parts if isinstance(part, (list, tuple))]):
        raise Refusal("indexes with a list of tensors", "Stack them")
    return method(tensor, key, *value)


def _as_number(observer: Observer, method: Callable[..., Any], tensor: Tensor) -> Any:
    if not _is_constant(observer, tensor):
        raise reads_a_value()
    return method(tensor)


def _unfused(_: Observer, attention: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return attention(*args, **kwargs)


def _show(observer: Observer, _: Any, tensor: Tensor, **kwargs: Any) -> str:
    with observer.pausing():
        return repr(tensor)


def _get_grad(observer: Observer, _: Any, tensor: Tensor) -> Any:
    if any(tensor is captured.stand_in for captured in observer.captured.values()):
        raise Refusal("reads a weight's gradient", "Read it before the scan")
    return _GET_GRAD(tensor)


def _set_data(observer: Observer, _: Any, tensor: Tensor, data: Tensor) -> None:
    observer.check_writable(tensor)
    _SET_DATA(tensor, data)


def _is_constant(observer: Observer, value: Any) -> bool:
    with observer.pausing():
        return observer.rate_of(value) is Rate.CONSTANT


def _flattened(data: Any) -> list[Any]:
    is_nested = isinstance(data, (list, tuple))
    return [leaf for item in data for leaf in _flattened(item)] if is_nested else [data]


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys(_EXPORTS, _export),
    **dict.fromkeys(MATRIX_FUNCTIONS, record_matrix_function),
    **dict.fromkeys(_CONSTRUCTORS, _construct),
    **dict.fromkeys(_SUBSCRIPTS, _subscript),
    **dict.fromkeys(_NUMBERS, _as_number),
    **dict.fromkeys(_ATTENTION, _unfused),
    F.one_hot: lambda _, __, *args, **kwargs: lower.one_hot(*args, **kwargs),
    Tensor.__repr__: _show,
    _GET_GRAD: _get_grad,
    _SET_DATA: _set_data,
}
