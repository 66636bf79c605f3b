"""The table of Paddle's operators. Layers, the model loader and the model saver all go by it.

    @defines("leaky_relu: X -> Out")
    def _leaky_relu(x, *, alpha=0.02): ...

A kernel's positional arguments are the operator's input slots. Its keyword arguments are the
attributes, under Paddle's names, and each default gives the attribute's type.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from unpadded.fluid.operators import Kernel, LoDRule

_Kernel = TypeVar("_Kernel", bound=Kernel)
ChooseRule = Callable[[Mapping[str, Any], int], LoDRule]  # by attributes and first input's rank


class Slot(NamedTuple):
    """`X` is one variable, `X?` is optional and `X*` is any number.

    In `Shape|ShapeList?`, the second slot holds the same sizes as one variable each.
    """

    name: str
    pieces: str
    is_optional: bool
    is_many: bool


class OpType(NamedTuple):
    name: str
    kernel: Kernel
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    scratch: tuple[str, ...]  # outputs that only Paddle's backward pass reads
    lod: LoDRule | ChooseRule
    only: Mapping[str, tuple[Any, ...]]  # attributes that the kernel lacks, and what they may be

    @property
    def defaults(self) -> Mapping[str, Any]:
        return getattr(self.kernel, "__kwdefaults__", None) or {}

    def lod_rule(self, attrs: Mapping[str, Any], rank: int) -> LoDRule:
        return self.lod({**self.defaults, **attrs}, rank) if callable(self.lod) else self.lod


BY_NAME: dict[str, OpType] = {}
BY_KERNEL: dict[Kernel, OpType] = {}


def defines(
    signature: str, lod: LoDRule | ChooseRule = "keep", **only: tuple[Any, ...]
) -> Callable[[_Kernel], _Kernel]:
    """`signature` reads `name other_name: inputs -> outputs; scratch`."""
    names, _, slots = signature.partition(":")
    inputs, _, results = slots.partition("->")
    outputs, _, scratch = results.partition(";")

    def register(kernel: _Kernel) -> _Kernel:
        BY_KERNEL[kernel] = op_type = OpType(
            names.split()[0],
            kernel,
            _slots(inputs),
            _slots(outputs),
            (*scratch.split(),),
            lod,
            only,
        )
        BY_NAME.update(dict.fromkeys(names.split(), op_type))
        return kernel

    return register


def unless_first_axis(attribute: str) -> ChooseRule:
    """Keeps the LoD, unless the attribute names the axis of the rows."""

    def rule(attrs: Mapping[str, Any], rank: int) -> LoDRule:
        axes = attrs[attribute]
        return "drop" if {0, -rank} & ({axes} if isinstance(axes, int) else {*axes}) else "keep"

    return rule


def _slots(text: str) -> tuple[Slot, ...]:
    return tuple(
        Slot(*word.rstrip("?*").partition("|")[::2], word[-1] == "?", word[-1] == "*")
        for word in text.split()
    )
