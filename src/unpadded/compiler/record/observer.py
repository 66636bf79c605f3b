"""Runs a step's ATen ops on stand-ins for its weights, and lists them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from unpadded import _torch
from unpadded._torch import Op, op_name
from unpadded.compiler import lower
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.record.capture import Interceptor, intercepting, map_tensors, tensors_in
from unpadded.compiler.record.opaque import BoundFunction
from unpadded.compiler.record.storages import placeholder_for, stand_in_for, storage_of
from unpadded.compiler.record.trace import READS_WEIGHTS, Scalar
from unpadded.compiler.refusal import Failure, Line, Refusal, is_about_values, running_line

# Twenty Runge-Kutta steps of a two-layer network are 2,800. Each op takes 1 to 4 ms to compile.
MAX_OPS = 10_000
FROM_PYTHON = ("lift_fresh", "lift_fresh_copy")  # torch.tensor(...), within the step
READS_ONLY_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
READS_ONLY_SHAPE |= {"empty_like", "new_empty", "new_empty_strided"}
_READS_VALUES = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_VALUE_SETS_SHAPE = ("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount")


@dataclass(frozen=True, eq=False)
class Captured:
    """A tensor that the step reached by itself, and the stand-in that torch was given instead."""

    original: Tensor
    stand_in: Tensor
    node: Node


class Check(NamedTuple):
    failures: Tensor  # true where the step, or torch, would have raised
    line: Line | None


class Observer(_torch.DispatchMode):
    """Refuses a step before it reads a tensor's value or writes to one of the user's tensors.

    Random ops take their numbers from `draw`, so torch's generator is left alone.
    """

    def __init__(self, draw: lower.Draw, stand_in: Callable[[Tensor], Tensor] = stand_in_for):
        super().__init__()
        self.ops: list[Hashable] = []
        self.scalars: list[Scalar] = []
        self.captured: dict[int, Captured] = {}
        self.checks: list[Check] = []
        self.rates: dict[UntypedStorage, Rate] = {}
        self.in_backward = False
        self._draw, self._new_stand_in = draw, stand_in
        self._serials: dict[UntypedStorage, int] = {}
        self._read_only: set[UntypedStorage] = set()
        self._refusal: Refusal | None = None
        self._paused = False

    @contextmanager
    def observing(self, boundary: FrameType, interceptor: Interceptor) -> Iterator[None]:
        """Observes what the code running under the frame `boundary` does to tensors."""
        self._boundary = boundary
        try:
            with intercepting(self._stand_in, interceptor), self:
                yield
        except Exception:
            if not self._refusal:
                raise
        finally:
            del self._boundary  # whose variables lead back here
        if self._refusal:  # even if the step caught it
            raise self._refusal

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """Gives a refusal the user's line, and keeps it in case the step catches it."""
        try:
            yield
        except Refusal as refusal:
            self._note(refusal)
            raise

    @contextmanager
    def pausing(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        try:
            with _torch.without_function_modes():
                yield
        finally:
            self._paused = paused

    def declare(self, tensor: Tensor, node: Node, *, read_only: bool = False) -> None:
        """Makes `tensor`, which shares its storage with no other, an input of the step."""
        self.rates[storage_of(tensor)] = node.rate
        self.log("input", [tensor], node.rate, tensor.dtype, tensor.requires_grad)
        if read_only:
            self._read_only.add(storage_of(tensor))

    def rate_of(self, value: Any) -> Rate:
        """How often the fastest of the tensors in `value` changes."""
        tensors = map(_torch.unwrapped, tensors_in(value))
        return max([Rate.CONSTANT, *[self.rates[t.untyped_storage()] for t in tensors]])

    def note_check(self, failures: Tensor) -> None:
        """The step goes on as if none of `failures`, which it must not write to, were true."""
        self.log("check", failures := _torch.unwrapped(failures))
        self.checks.append(Check(failures, running_line(self._boundary)))

    def check_writable(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._read_only:
            action = "writes to a tensor that outlives the step"
            raise Refusal(action, "Carry the value in the state")

    def note_opaque(
        self, call: BoundFunction, inputs: Sequence[Tensor], results: list[Tensor], linear: int
    ) -> None:
        """`call`, which was run while paused, is linear in so many of its first `inputs`."""
        self.log(call.name, inputs, call.arguments, results)
        self.rates |= dict.fromkeys(map(storage_of, results), self.rate_of(inputs))

    def note_filled(self, result: Tensor, items: list[Any]) -> None:
        """`result`, which was made while paused, holds these numbers and one-element tensors."""
        self.log("tensor", items, result, result.dtype)
        self.rates[storage_of(result)] = self.rate_of(items)

    def log(self, *parts: Any) -> None:
        self.ops.append(self._described(parts))

    def _described(self, values: Iterable[Any]) -> Hashable:
        """Without the floats, which go to `scalars`, and with a tensor's place for its values."""
        parts: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                serial = self._serials.setdefault(value.untyped_storage(), len(self._serials))
                value = serial, value.shape, value.stride(), value.storage_offset()
            elif isinstance(value, float):
                self.scalars.append(Scalar(value))
                value = float
            elif isinstance(value, (tuple, list, dict)):
                value = self._described(value.items() if type(value) is dict else value)
            parts.append(value)
        return tuple(parts)

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with _torch.without_function_modes():
                if self._paused or _only_finds_a_shape(args, kwargs):
                    return func(*args, **(kwargs or {}))
                if func is _torch.LAZY_ZEROS:  # which would have no memory to read
                    func = torch.ops.aten.zeros.default
                return self._dispatch(func, args, kwargs or {})
        except Refusal as refusal:
            self._note(refusal)
            raise
        except Exception as error:
            if is_about_values(error):  # a step that catches it takes a path that others would not
                self._note(Failure.of(error))
            raise

    def _note(self, refusal: Refusal) -> None:
        refusal.line = refusal.line or running_line(self._boundary)
        self._refusal = self._refusal or refusal

    def _dispatch(self, op: Op, args: Any, kwargs: Any) -> Any:
        name = op_name(op)
        if len(self.ops) > MAX_OPS:
            action = f"runs more than the limit of {MAX_OPS:,} ops, backward pass included"
            raise Refusal(action, "Turn an inner loop into more steps of the scan")
        if name == "_is_any_true" and self.in_backward:  # anomaly mode, looking for NaN
            return self._dispatch(torch.ops.aten.zeros.default, ([],), {"dtype": torch.bool})
        if name == "_assert_async":
            self.note_check(self._dispatch(torch.ops.aten.logical_not.default, args[:1], {}))
            return None
        if name in FROM_PYTHON:
            args, rate = (args[0].clone(),), Rate.CONSTANT
            self.scalars.append(Scalar(args[0].clone()))
            self.log(name, args[0].shape, args[0].dtype)
        else:
            args = (*args, *_torch.defaults_of(op)[len(args) :])
            tensors = tensors_in([*args, *kwargs.values()])
            if not all(map(self._is_own, tensors)):
                tensors = tensors_in(arguments := map_tensors(self._known, (args, kwargs)))
                args, kwargs = arguments
            rate = Rate.CONSTANT if name in READS_ONLY_SHAPE else self.rate_of(tensors)
            self.log(op, *args, *kwargs.items())
        result, rate = self._run(op, args, kwargs, rate)
        for storage in map(storage_of, tensors_in(result)):
            self._serials.setdefault(storage, len(self._serials))
            self.rates.setdefault(storage, rate)
        return result

    def _run(self, op: Op, args: Any, kwargs: Any, rate: Rate) -> tuple[Any, Rate]:
        """The result of an op whose arguments have this `rate`, and its own."""
        self._check_compilable(op, rate)
        written = self._written(op, args, kwargs) if _torch.written_arguments(op) else ()
        if lower.is_random(op):
            result, rate = self._sample(op, args, kwargs), Rate.TOKEN
        else:
            result = op(*args, **kwargs)
        for tensor in written:
            self.rates[tensor.untyped_storage()] = rate
        return result, rate

    def _check_compilable(self, op: Op, rate: Rate) -> None:
        if rate is Rate.WEIGHT and op_name(op) in _READS_VALUES:
            self.log(READS_WEIGHTS)
        else:
            check_compilable(op, rate)

    def _sample(self, op: Op, args: Any, kwargs: Any) -> Any:
        return lower.run_random(op, self._draw, args, kwargs, self.note_check)

    def _written(self, op: Op, args: Any, kwargs: Any) -> list[Tensor]:
        """The tensors whose values `op` changes, once it is known that it may."""
        places = _torch.written_arguments(op)
        targets = tensors_in([args[at] if at < len(args) else kwargs[key] for at, key in places])
        for target in targets:
            self.check_writable(target)
        return targets

    def _is_own(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self.rates

    def _known(self, tensor: Tensor) -> Tensor:
        if self._is_own(tensor):
            return tensor
        if tensor.requires_grad and not self.in_backward:
            raise Refusal("hands a weight to TorchScript or to an extension", "Use plain Python")
        return self._stand_in(tensor)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if self._is_own(tensor):
            return tensor
        if id(tensor) not in self.captured:
            with self.noting_refusals(), self.pausing(), _torch.without_transforms():
                storage_of(tensor)  # which refuses the kinds that have no plain one
                stand_in, name = self._new_stand_in(tensor), f"weight {len(self.captured)}"
                node = placeholder_for(tensor, name, Rate.WEIGHT)
                self.declare(stand_in, node, read_only=True)
                self.log(type(tensor).__name__, tensor.device)
            self.captured[id(tensor)] = Captured(tensor, stand_in, node)
        return self.captured[id(tensor)].stand_in


def _only_finds_a_shape(args: Any, kwargs: Any) -> bool:
    """Forward-mode AD does so on the meta device. No tensor of a recording is there."""
    if kwargs and (device := kwargs.get("device")):
        return bool(device.type == "meta")
    return bool(args) and type(args[0]) is Tensor and args[0].is_meta


def check_compilable(op: Op, rate: Rate) -> None:
    name = op_name(op)
    if rate is Rate.CONSTANT:
        return
    if name in _READS_VALUES:
        raise reads_a_value()
    if name in _VALUE_SETS_SHAPE:
        raise lower.shape_from_values()


def reads_a_value() -> Refusal:
    return Refusal("branches on a tensor's value, or reads it as a number", "Use torch.where")
