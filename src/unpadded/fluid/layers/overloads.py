"""Python's operators on a `Variable`. They are layers, so they cannot be defined with the class."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from unpadded.fluid.layers.arithmetic import combine, scale
from unpadded.fluid.layers.basics import cast
from unpadded.fluid.layers.indexing import cut, strided_slice
from unpadded.fluid.layers.inputs import full_like
from unpadded.fluid.layers.tensors import unsqueeze
from unpadded.fluid.variable import Variable

_ARITHMETIC = {
    name: f"elementwise_{name}" for name in ("add", "sub", "mul", "floordiv", "mod", "pow")
}
_ARITHMETIC["truediv"] = "elementwise_div"
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less_than", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater_than", "ge": "greater_equal"}
_END = 2**31 - 1


def _method(type: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(x: Variable, y: Any) -> Any:
        if isinstance(y, Variable):
            # Paddle aligns the first axes if y has a batch axis, and the last ones otherwise.
            axis = 0 if y.shape[0] == -1 and len(y.shape) < len(x.shape) else -1
            return combine(type, x, y if y.dtype == x.dtype else cast(y, x.dtype), axis)
        if not isinstance(y, numbers.Real):
            return NotImplemented
        number: Any = y
        match type:
            case "elementwise_add":
                return scale(x, 1, number)
            case "elementwise_sub":
                return scale(x, -1, number) if is_reflected else scale(x, 1, -number)
            case "elementwise_mul":
                return scale(x, number)
        other = full_like(x, number)
        return combine(type, other, x) if is_reflected else combine(type, x, other)

    return method


def _index(x: Variable, index: Any) -> Variable:
    parts = list(index) if isinstance(index, tuple) else [index]
    spare = len(x.shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0:
        raise IndexError(f"{x} has too few axes for this index.")
    parts = [p for part in parts for p in ([slice(None)] * spare if part is ... else [part])]
    cuts: list[tuple[int, Any, Any]] = []
    dropped = []
    for axis, part in enumerate(part for part in parts if part is not None):
        if isinstance(part, (numbers.Integral, Variable)):
            item: Any = part
            cuts.append((axis, item, item + 1 or _END))
            dropped.append(axis)
        elif not isinstance(part, slice):
            raise NotImplementedError(
                "A Variable can be indexed only by integers and slices of them. Use layers.gather."
            )
        elif part.step not in (None, 1):
            start, stop = (0, _END) if part.step > 0 else (_END, -_END)
            start = start if part.start is None else part.start
            stop = stop if part.stop is None else part.stop
            x = strided_slice(x, [axis], [start], [stop], [part.step])
        elif part.start is not None or part.stop is not None:
            cuts.append((axis, part.start or 0, _END if part.stop is None else part.stop))
    if cuts:
        axes, starts, ends = zip(*cuts, strict=True)
        x = cut(x, axes, starts, ends, dropped)
    kept = [part for part in parts if part is None or isinstance(part, slice)]
    added = [axis for axis, part in enumerate(kept) if part is None]
    if len(dropped) == len(parts) - len(added) and not spare:
        added = added[:-1]  # a single item has kept one axis
    return unsqueeze(x, added) if added else x


def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "__neg__": lambda x: scale(x, -1.0),
        "__getitem__": _index,
        "astype": cast,
    }
    for name, type in (_ARITHMETIC | _COMPARISONS).items():
        methods[f"__{name}__"] = _method(type)
    for name, type in _ARITHMETIC.items():
        methods[f"__r{name}__"] = _method(type, is_reflected=True)
    for name, method in methods.items():
        setattr(Variable, name, method)
