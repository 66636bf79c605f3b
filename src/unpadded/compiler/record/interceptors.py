"""The torch functions that are not recorded as the ops that they run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from unpadded._torch import traceable_assert
from unpadded.compiler import lower
from unpadded.compiler.ir import Rate
from unpadded.compiler.record.checks import passing_answer
from unpadded.compiler.record.matrix_functions import MATRIX_FUNCTIONS, record_matrix_function
from unpadded.compiler.record.observer import Observer, reads_a_value
from unpadded.compiler.record.storages import literal_of
from unpadded.compiler.record.trace import READS_WEIGHTS
from unpadded.compiler.refusal import Refusal

_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.apply_)
# Torch reads the tensors in a list as numbers, and hides that from the recorder.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)
_NUMBERS = (Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__)
# Those that give a bool, each with a way to get it as a tensor whose elements must all be true.
_QUESTIONS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), lambda t: _one(t) != 0),
    **dict.fromkeys((torch.allclose, Tensor.allclose), torch.isclose),
    **dict.fromkeys((torch.equal, Tensor.equal), lambda a, b: _equal(a, b)),
}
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
            observer.declare(tensor, literal_of(tensor))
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
    if (rate := _rate(observer, tensor)) > Rate.WEIGHT:
        raise reads_a_value()
    if rate is Rate.WEIGHT:  # here too, since a constructor hides the op that reads it
        observer.log(READS_WEIGHTS)
    return method(tensor)


def _ask(observer: Observer, question: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    answer = passing_answer(args[0] if question is Tensor.__bool__ else None)
    rate = _rate(observer, (args, kwargs))
    if answer is None and rate > Rate.WEIGHT:
        raise reads_a_value()
    # A constant that passes is noted too, since only a recorder knows all constants for such.
    with observer.pausing():
        is_known_to_fail = rate is Rate.CONSTANT and question(*args, **kwargs) != answer
    if answer is None or is_known_to_fail:
        return question(*args, **kwargs)
    holds = _QUESTIONS[question](*args, **kwargs).all()
    observer.note_check(~holds if answer else holds)
    return answer


def _one(tensor: Tensor) -> Tensor:
    if tensor.numel() != 1:
        raise RuntimeError(f"The truth of a tensor of {tensor.numel()} values is ambiguous.")
    return tensor.detach().reshape(())


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return a == b if a.shape == b.shape else a.new_zeros((), dtype=torch.bool)


def _item(observer: Observer, method: Callable[..., Any], tensor: Tensor) -> Any:
    """A number that only goes into a check stays a tensor, with the precision of Python's."""
    if _rate(observer, tensor) <= Rate.WEIGHT:
        return method(tensor)
    if passing_answer() is None and passing_answer(is_number=True) is None:
        raise reads_a_value()
    return _one(tensor).double() if tensor.is_floating_point() else _one(tensor)


def _assert(observer: Observer, _: Any, condition: Tensor, message: str) -> None:
    observer.note_check(_one(condition) == 0)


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
    return _rate(observer, value) is Rate.CONSTANT


def _rate(observer: Observer, value: Any) -> Rate:
    with observer.pausing():
        return observer.rate_of(value)


def _flattened(data: Any) -> list[Any]:
    is_nested = isinstance(data, (list, tuple))
    return [leaf for item in data for leaf in _flattened(item)] if is_nested else [data]


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys(_EXPORTS, _export),
    **dict.fromkeys(MATRIX_FUNCTIONS, record_matrix_function),
    **dict.fromkeys(_CONSTRUCTORS, _construct),
    **dict.fromkeys(_SUBSCRIPTS, _subscript),
    **dict.fromkeys(_NUMBERS, _as_number),
    **dict.fromkeys(_QUESTIONS, _ask),
    **dict.fromkeys(lower.RECURRENT_LAYERS, lambda _, f, *args: lower.RECURRENT_LAYERS[f](*args)),
    Tensor.item: _item,
    traceable_assert: _assert,
    **dict.fromkeys(_ATTENTION, _unfused),
    F.one_hot: lambda _, __, *args, **kwargs: lower.one_hot(*args, **kwargs),
    Tensor.__repr__: _show,
    _GET_GRAD: _get_grad,
    _SET_DATA: _set_data,
}
