"""The torch functions that are not recorded as the ops that they run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.compiler import lower
from unpadded.compiler.ir import Rate, build
from unpadded.compiler.record.capture import Interceptors, tensors_in
from unpadded.compiler.record.matrix_functions import MATRIX_FUNCTIONS, record_matrix_function
from unpadded.compiler.record.recorder import Recorder, reads_a_value
from unpadded.compiler.refusal import Refusal

_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.apply_)
# Torch reads the tensors in a list as numbers, and hides that from the recorder.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)
_NUMBERS = (Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__)
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__


def interceptors(recorder: Recorder) -> Interceptors:
    def bound(replacement: Callable[..., Any]) -> Callable[..., Any]:
        return recorder.noting_refusals()(partial(replacement, recorder))

    return {
        **{f: partial(bound(_export), f) for f in _EXPORTS},
        **{f: partial(bound(record_matrix_function), f) for f in MATRIX_FUNCTIONS},
        **{f: partial(bound(_construct), f) for f in _CONSTRUCTORS},
        **{f: partial(bound(_subscript), f) for f in _SUBSCRIPTS},
        **{f: partial(bound(_as_number), f) for f in _NUMBERS},
        F.one_hot: lower.one_hot,
        Tensor.__repr__: bound(_show),
        _SET_DATA: bound(_set_data),
    }


def _export(
    recorder: Recorder, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not _is_constant(recorder, tensor):
        action = f"takes a tensor's values out of torch, with {method.__name__}"
        raise Refusal(action, "Use torch ops")
    with recorder.pausing():
        exported = method(tensor, *args, **kwargs)
        if exported is tensor:
            recorder.storages.write(tensor, build.literal(tensor))
        return exported


def _construct(recorder: Recorder, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    data = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, (list, tuple))), ())
    if _is_constant(recorder, data):
        return result
    items, storages = _flattened(data), recorder.storages
    if len(items) != result.numel():
        raise reads_a_value()
    with recorder.pausing():
        parts = [
            storages.read(item if isinstance(item, Tensor) else element, None, result.dtype)
            for item, element in zip(items, result.flatten(), strict=True)
        ]
        storages.write(result, build.concat(parts))
    return result


def _subscript(
    recorder: Recorder, method: Callable[..., Any], tensor: Tensor, key: Any, *value: Any
) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if not _is_constant(recorder, [part for part in parts if isinstance(part, (list, tuple))]):
        raise Refusal("indexes with a list of tensors", "Stack them")
    return method(tensor, key, *value)


def _as_number(recorder: Recorder, method: Callable[..., Any], tensor: Tensor) -> Any:
    if not _is_constant(recorder, tensor):
        raise reads_a_value()
    return method(tensor)


def _show(recorder: Recorder, tensor: Tensor, **kwargs: Any) -> str:
    with recorder.pausing():
        return repr(tensor)


def _set_data(recorder: Recorder, tensor: Tensor, data: Tensor) -> None:
    recorder.check_writable(tensor)
    _SET_DATA(tensor, data)


def _is_constant(recorder: Recorder, value: Any) -> bool:
    with recorder.pausing():
        return all(recorder.storages.read(t).rate is Rate.CONSTANT for t in tensors_in(value))


def _flattened(data: Any) -> list[Any]:
    is_nested = isinstance(data, (list, tuple))
    return [leaf for item in data for leaf in _flattened(item)] if is_nested else [data]
