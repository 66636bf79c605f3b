"""The symbols that layers take and return."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from unpadded.fluid.dtypes import name_of
from unpadded.fluid.operators import Role


class Owner(Protocol):
    """What a variable needs of the block that it belongs to."""

    program: Any

    def note_change(self) -> None: ...


class Spec(NamedTuple):
    """What is known of a value before the program runs. A size of -1 is not."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    lod_level: int = 0

    def admits(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(a == b or -1 in (a, b) for a, b in pairs)

    def __str__(self) -> str:
        levels = f" with lod_level {self.lod_level}" if self.lod_level else ""
        return f"{name_of(self.dtype)}{list(self.shape)}{levels}"


_Arithmetic = Callable[["Variable", "Variable | float"], "Variable"]


class Variable:
    """A named value of a program. `layers.overloads` gives it Python's operators."""

    __getitem__: Callable[[Variable, Any], Variable]
    __add__: ClassVar[_Arithmetic]
    __sub__: ClassVar[_Arithmetic]
    __rsub__: ClassVar[_Arithmetic]
    __mul__: ClassVar[_Arithmetic]
    __floordiv__: ClassVar[_Arithmetic]
    __mod__: ClassVar[_Arithmetic]
    __le__: ClassVar[_Arithmetic]
    __gt__: ClassVar[_Arithmetic]
    __hash__ = object.__hash__
    __iter__ = None  # or Python would index it without end
    # Makes NumPy leave `np.float32(2) * variable` to us.
    __array_ufunc__ = None

    def __init__(self, block: Owner, name: str, spec: Spec, *, persistable: bool = False) -> None:
        self.block, self.name, self.spec = block, name, spec
        self.persistable, self.stop_gradient = persistable, False
        self.is_data = self.checks_feed = self.is_array = False
        self.is_untyped_if_empty = False  # as Paddle fetches it: float64, of shape [0]
        self.role: Role = "forward"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("persistable", "stop_gradient"):
            self.block.note_change()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def lod_level(self) -> int:
        return self.spec.lod_level

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}: {self.spec})"


class Parameter(Variable):
    """A variable that optimizers train."""

    def __init__(self, block: Owner, name: str, spec: Spec) -> None:
        super().__init__(block, name, spec, persistable=True)
        self.trainable = self.do_model_average = True
        self.optimize_attr = {"learning_rate": 1.0}
        self.regularizer: Any = None
        self.gradient_clip_attr: Any = None


def check_variable(value: object, what: str) -> Variable:
    if not isinstance(value, Variable):
        raise TypeError(
            f"{what} must be a Variable, not {type(value).__name__}. Declare an input with "
            "fluid.data, or a constant with layers.assign."
        )
    return value


def name_of_variable(given: Variable | str) -> str:
    return given if isinstance(given, str) else check_variable(given, "A feed or a fetch").name
