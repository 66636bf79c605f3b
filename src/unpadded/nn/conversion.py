"""`convert` and `revert`."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from unpadded.nn.layers import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {nn.RNN: RNN, nn.LSTM: LSTM, nn.GRU: GRU}
_ORIGINALS = {ours: torchs for torchs, ours in _REPLACEMENTS.items()}
_MARK = "_is_converted"
# What torch's `forward` goes through, and ours does not.
_UNUSED_METHODS = (
    *("check_forward_args", "check_hidden_size", "check_input", "permute_hidden"),
    *("get_expected_cell_size", "get_expected_hidden_size", "_update_flat_weights"),
)


def convert(model: Model, *, report: Callable[[str], object] | None = None) -> Model:
    """Turns every `torch.nn.RNN`, `LSTM` and `GRU` in `model` into unpadded's, and returns `model`.

    >>> layers = {"encoder": nn.LSTM(8, 16), "decoder": nn.GRUCell(8, 16)}
    >>> model = convert(nn.ModuleDict(layers), report=print)
    converted encoder (LSTM)
    skipped decoder (GRUCell): it is a cell, whose loop is the caller's. Run it with scan
    >>> type(model["encoder"]) is LSTM
    True

    Only the class of each layer changes. It stays the same object, with the same parameters, hooks
    and parametrizations, so an optimizer built beforehand goes on working. A subclass keeps its own
    code, and its `super().forward` becomes unpadded's. A layer that cannot be converted is left as
    it is, with a warning.

    Args:
        report: Is called with a line of text for each recurrent module, converted or not.
    """
    _check_module(model, "convert")
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function such as print, not {report!r}.")
    for path, module in model.named_modules():
        name, cls = path or "the model", parametrize.type_before_parametrizations(module)
        if isinstance(module, (RNN, LSTM, GRU)):
            reason = "it is unpadded's already"
        elif isinstance(module, nn.RNNCellBase):
            reason = "it is a cell, whose loop is the caller's. Run it with scan"
        elif not _is_layer(module):
            continue
        elif reason := _obstacle(module, cls):
            warnings.warn(f"convert left {name} as it is, because {reason}.", stacklevel=2)
        else:
            _change_class(module, _converted(cls))
            vars(module)[_MARK] = True
        if report:
            described = f"{name} ({cls.__name__})"
            report(f"skipped {described}: {reason}" if reason else f"converted {described}")
    return model


def revert(model: Model) -> Model:
    """Gives each layer that `convert` changed its own class again, and returns `model`.

    >>> type(revert(convert(nn.GRU(8, 16)))) is nn.GRU
    True

    A layer that was built from `unpadded.nn` stays as it is.
    """
    _check_module(model, "revert")
    for module in model.modules():
        if vars(module).pop(_MARK, False):
            cls = parametrize.type_before_parametrizations(module)
            _change_class(module, _ORIGINALS.get(cls, cls.__bases__[0]))
    return model


def _check_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}.")


def _is_layer(module: nn.Module) -> bool:
    """Quantized and scripted layers count, though they derive from none of torch's."""
    is_torchs = type(module).__module__.startswith("torch.")
    name = getattr(module, "original_name", type(module).__name__) if is_torchs else None
    return isinstance(module, nn.RNNBase) or name in ("RNN", "LSTM", "GRU")


def _obstacle(layer: nn.Module, cls: type) -> str:
    """Why `layer` might compute something else with another class, or nothing."""
    if not isinstance(layer, tuple(_REPLACEMENTS)):
        return f"{cls.__module__}.{cls.__name__} derives from none of torch's RNN, LSTM and GRU"
    if "forward" in vars(layer):
        return "its forward has been replaced on the object itself"
    for own in (base for base in cls.__mro__ if not base.__module__.startswith("torch.nn.")):
        if method := next((name for name in _UNUSED_METHODS if name in vars(own)), None):
            return f"{own.__name__} overrides {method}, which unpadded's layer does not call"
        functions = (inspect.unwrap(f) for f in vars(own).values() if inspect.isfunction(f))
        if any("_flat_weights" in _names_in(f.__code__) for f in functions):
            return f"{own.__name__} uses _flat_weights, which unpadded's layer does not read"
    try:
        _converted(cls)
    except TypeError as error:
        return f"{cls.__name__} cannot be subclassed ({error})"
    return ""


def _names_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else [constant]


@functools.cache
def _converted(cls: type) -> type:
    """For a subclass, one more in which unpadded's layer comes between it and torch's."""
    if cls in _REPLACEMENTS:
        return _REPLACEMENTS[cls]
    ours = next(ours for torchs, ours in _REPLACEMENTS.items() if issubclass(cls, torchs))

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        return _blank_layer, (cls,), layer.__getstate__()

    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls.__name__, (cls, ours), {**names, "__reduce_ex__": reduce})


def _blank_layer(cls: type) -> object:
    """Pickles name this function, since no module holds the class."""
    return object.__new__(_converted(cls))


def _change_class(layer: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(layer):
        # Parametrizations are properties of a generated subclass, which deep copies share.
        cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
    layer.__class__ = cls
