"""The operators and methods that a `Ragged` shares with a tensor."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar, cast

from torch import Tensor

from unpadded._tracing import is_dynamo_compiling, one_node
from unpadded.ragged.callers import package_of
from unpadded.ragged.flat import Flat
from unpadded.ragged.ops.axes import Function
from unpadded.ragged.ops.refusals import refusal
from unpadded.ragged.ops.table import RULES, apply

_Self = TypeVar("_Self")


class _Method(Protocol):
    """To a type checker, a method that returns the type that it was called on."""

    def __get__(self, instance: _Self, owner: Any = None) -> Callable[..., _Self]: ...


_METHODS = frozenset(
    name for name in dir(Tensor) if name[0] != "_" and getattr(Tensor, name) in RULES
)


def _call_method(func: Function, self: TensorMethods, *args: Any, **kwargs: Any) -> Any:
    return self.__torch_function__(func, (), (self, *args), kwargs)


def _method(name: str) -> _Method:
    func = getattr(Tensor, name)

    def method(self: TensorMethods, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(func, (), (self, *args), kwargs)

    method.__name__, method.__doc__ = name, f"`Tensor.{name}`, for each sequence."
    return cast(_Method, method)


def _operator(name: str) -> tuple[_Method, _Method, _Method]:
    return _method(f"__{name}__"), _method(f"__r{name}__"), _method(f"__i{name}__")


def _of_tokens(name: str) -> Any:
    return property(lambda self: getattr(self._flat().tokens, name))


class TensorMethods:
    """Sends operators, methods and torch functions through the table of rules.

    It is no `ABC`, since that would slow down every `isinstance`.
    """

    @abstractmethod
    def _flat(self) -> Flat:
        """This, as the rules see it."""

    @staticmethod
    @abstractmethod
    def _from_flat(flat: Flat) -> Any:
        """The result of a rule, as the caller sees it."""

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            from unpadded._dynamo import as_written

            func, args = as_written(func, args)
        return TensorMethods._apply(cls, func, args, kwargs)

    @staticmethod
    @one_node
    def _apply(cls: Any, func: Function, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        given: dict[Flat, TensorMethods] = {}

        def enter(value: Any) -> Any:
            if isinstance(value, TensorMethods):
                flat = value._flat()
                given[flat] = value
                return flat
            return type(value)(map(enter, value)) if type(value) in (list, tuple) else value

        def leave(value: Any) -> Any:
            if isinstance(value, Flat):
                # As with a tensor, an in-place method or an idle `to` returns its very input.
                return given[value] if value in given else cls._from_flat(value)
            if isinstance(value, (list, tuple)):
                return type(value)([leave(part) for part in value])
            return value

        keywords = {key: enter(value) for key, value in (kwargs or {}).items()}
        return leave(apply(func, [enter(arg) for arg in args], keywords))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Every method of `Tensor` that has a rule."""
        func = None if name.startswith("_") else getattr(Tensor, name, None)
        if func is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name not in _METHODS:
            raise AttributeError(refusal(name))
        return partial(_call_method, func, self)

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *_METHODS}]

    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("sub")
    __mul__, __rmul__, __imul__ = _operator("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator("floordiv")
    __mod__, __rmod__, __imod__ = _operator("mod")
    __pow__, __rpow__, __ipow__ = _operator("pow")
    __and__, __rand__, __iand__ = _operator("and")
    __or__, __ror__, __ior__ = _operator("or")
    __xor__, __rxor__, __ixor__ = _operator("xor")
    __lshift__, __rlshift__, __ilshift__ = _operator("lshift")
    __rshift__, __rrshift__, __irshift__ = _operator("rshift")
    __matmul__, __rmatmul__ = _method("__matmul__"), _method("__rmatmul__")
    __neg__, __pos__ = _method("__neg__"), _method("__pos__")
    __abs__, __invert__ = _method("__abs__"), _method("__invert__")
    __lt__, __le__ = _method("__lt__"), _method("__le__")
    __gt__, __ge__ = _method("__gt__"), _method("__ge__")
    __eq__: Any = _method("__eq__")
    __ne__: Any = _method("__ne__")
    __hash__ = object.__hash__

    # `__getattr__` would find these too, but a type checker would not know what they return.
    to, detach, clone = _method("to"), _method("detach"), _method("clone")
    pin_memory, requires_grad_ = _method("pin_memory"), _method("requires_grad_")
    flip, softmax, cumsum = _method("flip"), _method("softmax"), _method("cumsum")

    # Makes NumPy leave `array * ragged` to us, and not take the sequences for its elements.
    __array_ufunc__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A Ragged is not one array. Use r.numpy(), or r.to_padded().numpy().")

    def __bool__(self) -> NoReturn:
        # Otherwise `if a == b` would ask for the length, and hold for any batch but an empty one.
        raise TypeError("A Ragged is neither true nor false. Use r.any(), r.all() or len(r).")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(refusal("__setitem__"))

    is_cpu, is_cuda, is_meta = _of_tokens("is_cpu"), _of_tokens("is_cuda"), _of_tokens("is_meta")
    requires_grad, grad_fn = _of_tokens("requires_grad"), _of_tokens("grad_fn")
    is_leaf, is_nested = _of_tokens("is_leaf"), False

    @property
    def data(self) -> Any:
        flat = self._flat()
        if not is_dynamo_compiling() and package_of(sys._getframe(1)) == "torchinfo":
            return flat.tokens.data  # it multiplies the sizes, as it does those of a pack's data
        return self._from_flat(flat.with_tokens(flat.tokens.data))

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    @property
    def ndim(self) -> int:
        return self._flat().ndim

    def ndimension(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or one entry of it."""
        flat = self._flat()
        return flat.shape if dim is None else flat.shape[flat.axis(dim)]
