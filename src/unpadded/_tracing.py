"""Code that `torch.compile` and `torch.export` trace. Importing this does not import dynamo.

Both run the same Python on fake tensors: `torch.export` does so by itself, and dynamo is handed
each `one_node` whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from unpadded import _torch
from unpadded.errors import CompileError

F = TypeVar("F", bound=Callable[..., Any])

is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_exporting = torch.compiler.is_exporting
_is_in_node = _torch.in_node.get


def is_graphing() -> bool:
    """Whether tensors have no values, and all that is done to them goes into a graph."""
    return is_dynamo_compiling() or ((_is_exporting() or _is_in_node()) and _torch.is_faking())


def whole(function: F) -> F:
    """Dynamo traces all of it or none: after a graph break within, it runs as plain Python."""
    _torch.never_compile_from(function.__code__)
    return function


def one_node(function: F) -> F:
    """Dynamo does not look inside. It may take and return tensors, constants, and containers and
    dataclasses of those. An object is a constant if its class says that it `never_changes`.

    If it raises while it is traced, the graph breaks.
    """

    @functools.wraps(function)
    @whole
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from unpadded._dynamo import call_as_one_node

            return call_as_one_node(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, wrapper)


def check_readable(tensor: Tensor) -> None:
    """Raises unless the values of these lengths or indices may be fixed in what is being traced."""
    if type(tensor) is not Tensor and is_graphing():
        refuse_to_read_lengths()
    if _torch.is_traced_data(tensor):
        raise CompileError(
            "torch.jit.trace would fix these lengths, and so be wrong for any others. Use "
            "torch.export, which takes them as data."
        )


def refuse_to_read_lengths() -> NoReturn:
    raise CompileError(
        "This needs the lengths of a Ragged as Python numbers, and in a graph they are data. Do it "
        "outside the graph, or on r.to_padded() and r.mask()."
    )
