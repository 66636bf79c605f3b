"""Runs ATen ops for real, and notes each result as a node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from unpadded import _torch
from unpadded._torch import Op, op_name
from unpadded.compiler import lower
from unpadded.compiler.ir import Node, Rate, build
from unpadded.compiler.record.capture import Interceptors, map_tensors, swapping, tensors_in
from unpadded.compiler.record.opaque import BoundFunction, opaque_nodes
from unpadded.compiler.record.storages import Storages, stand_in_for, storage_of
from unpadded.compiler.refusal import Line, Refusal, running_line

# Twenty Runge-Kutta steps of a two-layer network are 2,800. Each op takes 1 to 4 ms to compile.
MAX_OPS = 10_000
_READS_VALUES = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_VALUE_SETS_SHAPE = ("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount")
_READS_ONLY_SHAPE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


@dataclass(frozen=True, eq=False)
class Captured:
    """A tensor that the step reached by itself, and the copy that it was given instead."""

    original: Tensor
    stand_in: Tensor
    node: Node


class Recorder(_torch.DispatchMode):
    """An op on constants is folded. Any other takes the first that applies: our decomposition,
    our primitive, an opaque node (for weights alone), and torch's decomposition.
    """

    def __init__(self, draw: lower.Draw) -> None:
        super().__init__()
        self._draw = draw
        self.storages = Storages()
        self.captured: dict[int, Captured] = {}
        self.in_backward = False
        self.hides_errors = False  # whether an error of torch's would show as NaN
        self.lines: dict[Node, Line | None] = {}
        self._read_only: set[UntypedStorage] = set()
        self._lowering: list[Op] = []
        self._ops = 0
        self._refusal: Refusal | None = None
        self._paused = False

    @contextmanager
    def recording(self, boundary: FrameType, interceptors: Interceptors) -> Iterator[None]:
        """Records what the code running under the frame `boundary` does to tensors."""
        self._boundary = boundary
        try:
            with swapping(self._stand_in, interceptors), self:
                yield
        except Exception:
            if not self._refusal:
                raise
        if self._refusal:  # even if the step caught it
            raise self._refusal

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """Gives a refusal the user's line, and keeps it in case the step catches it."""
        try:
            yield
        except Refusal as refusal:
            refusal.line = refusal.line or running_line(self._boundary)
            self._refusal = self._refusal or refusal
            raise

    def declare(self, tensor: Tensor, node: Node, *, read_only: bool) -> None:
        """Makes `tensor`, which shares memory with no other, an input of the graph."""
        self.storages.write(tensor, node)
        if read_only:
            self._read_only.add(storage_of(tensor))

    def check_writable(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._read_only:
            action = "writes to a tensor that outlives the step"
            raise Refusal(action, "Carry the value in the state")

    def check_no_gradient_escapes(self, outputs: Iterable[Tensor]) -> None:
        """A weight that autograd saw in place of its stand-in would get no gradient."""
        seen = {None, *(captured.stand_in.grad_fn for captured in self.captured.values())}
        pending: list[Any] = [output.grad_fn for output in outputs]
        while pending:
            if (function := pending.pop()) in seen:
                continue
            seen.add(function)
            pending += [earlier for earlier, _ in function.next_functions]
            if (
                function.name().endswith("AccumulateGrad")
                and function.variable not in self.storages
            ):
                action = "hands a weight to an autograd.Function in a way that cannot be recorded"
                raise Refusal(
                    action, "Write TheFunction.apply(...) in the step, not an alias of it"
                )

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_function_modes():
            if self._paused:
                return func(*args, **(kwargs or {}))
            with self.noting_refusals():
                return self._record(func, args, kwargs or {})

    @contextmanager
    def pausing(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        try:
            with _torch.without_function_modes():
                yield
        finally:
            self._paused = paused

    def _stand_in(self, tensor: Tensor) -> Tensor:
        with self.noting_refusals():
            if tensor in self.storages:
                return tensor
        if id(tensor) not in self.captured:
            with self.pausing():
                stand_in, name = stand_in_for(tensor), f"weight {len(self.captured)}"
                node = build.placeholder(name, tensor.numel(), tensor.dtype, Rate.WEIGHT)
                self.declare(stand_in, node, read_only=True)
            self.captured[id(tensor)] = Captured(tensor, stand_in, node)
        return self.captured[id(tensor)].stand_in

    def _record(self, op: Op, args: Any, kwargs: Any) -> Any:
        name = op_name(op)
        if name in ("lift_fresh", "lift_fresh_copy"):  # torch.tensor(...), within the step
            return self._fold(args[0].clone())
        self._ops += not self._lowering
        if self._ops > MAX_OPS:
            action = f"runs more than the limit of {MAX_OPS:,} ops, backward pass included"
            raise Refusal(action, "Turn an inner loop into more steps of the scan")
        args, kwargs = map_tensors(self._known, (args, kwargs))
        rates = [self.storages.read(tensor).rate for tensor in tensors_in((args, kwargs))]
        rate = max(rates, default=Rate.CONSTANT)
        if (composite := self._as_composite(op, args, kwargs)) is not NotImplemented:
            return composite
        if lower.is_random(op):
            with self._lowering_of(op):
                return lower.run_random(op, self._draw, args, kwargs)
        _check_compilable(op, rate)
        if _torch.written_arguments(op) and torch.Tag.inplace_view not in op.tags:
            return self._write(op, args, kwargs)
        result = op(*args, **kwargs)
        fresh = [tensor for tensor in tensors_in(result) if tensor not in self.storages]
        if "empty" in name.split("_"):
            return self._fold(result.zero_())
        if rate is Rate.CONSTANT or name in _READS_ONLY_SHAPE:
            map_tensors(self._fold, fresh)
        elif fresh:
            self._lower(op, args, kwargs, result, rate)
        return result

    def _known(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and not self.in_backward and tensor not in self.storages:
            raise Refusal("hands a weight to TorchScript or to an extension", "Use plain Python")
        return self._stand_in(tensor)

    def _fold(self, tensor: Tensor) -> Tensor:
        self.storages.write(tensor, build.literal(tensor))
        return tensor

    def _as_composite(self, op: Op, args: Any, kwargs: Any) -> Any:
        # Autograd has already taken apart the composite ops that the step calls itself.
        if not self._lowering or op_name(op) in lower.DECOMPOSITIONS:
            return NotImplemented
        with self:
            return op.decompose(*args, **kwargs)

    def _write(self, op: Op, args: Any, kwargs: Any) -> Any:
        """An op that works in place, or has `out=`, is its pure form followed by a copy."""
        written, name = _torch.written_arguments(op), op_name(op)
        targets = tensors_in([args[at] if at < len(args) else kwargs[k] for at, k in written])
        for target in targets:
            self.check_writable(target)
        if name == "copy_":
            sources = [args[1]]
        else:
            pure = getattr(torch.ops.aten, name.removesuffix("_"), None)
            if pure is None or any(0 < at < len(args) for at, _ in written):
                raise _no_lowering(op)
            with self._lowering_of(op):
                outs = dict(written).values()
                sources = tensors_in(pure(*args, **{k: kwargs[k] for k in kwargs.keys() - outs}))
        result = op(*args, **kwargs)
        for target, source in zip(targets, sources, strict=True):
            self.storages.write(target, self.storages.read(source, target.shape, target.dtype))
        return result

    @contextmanager
    def _lowering_of(self, op: Op) -> Iterator[None]:
        self._lowering.append(op)
        try:
            with self:
                yield
        finally:
            self._lowering.pop()

    def _lower(self, op: Op, args: Any, kwargs: Any, result: Any, rate: Rate) -> None:
        name, results = op_name(op), tensors_in(result)
        nodes = self._decompose(op, lower.DECOMPOSITIONS.get(name), args, kwargs, result)
        if nodes is None and name in lower.PRIMITIVES:
            nodes = [lower.PRIMITIVES[name](self.storages.read, result, *args, **kwargs)]
        if nodes is None and rate is Rate.WEIGHT:
            call = BoundFunction.of(name, op, args, kwargs)
            nodes = opaque_nodes(self.storages, call, tensors_in((args, kwargs)), results)
        if nodes is None and op not in self._lowering:
            nodes = self._decompose(op, _torch.torch_decomposition(op), args, kwargs, result)
        if nodes is None:
            raise _no_lowering(next((o for o in self._lowering if o.namespace == "aten"), op))
        for tensor, node in zip(results, nodes, strict=True):
            self.storages.write(tensor, node)
            if node.base not in self.lines:
                self.lines[node.base] = running_line(self._boundary)

    def _decompose(
        self, op: Op, definition: Callable[..., Any] | None, args: Any, kwargs: Any, result: Any
    ) -> list[Node] | None:
        """Records `definition` in place of `op`, unless there is none or it declines."""
        if definition is None:
            return None
        with self._lowering_of(op):
            found = definition(*args, **kwargs)
        if found is NotImplemented:
            return None
        nodes = []
        for real, ours in zip(_as_list(result), _as_list(found), strict=True):
            if real is None:  # a gradient that was not asked for
                continue
            if ours is None or real.numel() == 0:  # scratch memory, which no lowering reads
                nodes.append(build.constant(0, real.numel(), real.dtype))
            elif ours.numel() == real.numel():
                nodes.append(self.storages.read(ours, None, real.dtype))
            else:
                return None
        return nodes


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _check_compilable(op: Op, rate: Rate) -> None:
    name = op_name(op)
    if rate is Rate.CONSTANT:
        return
    if name in _READS_VALUES:
        raise reads_a_value()
    if name == "_is_all_true":
        raise Refusal("checks a distribution's arguments", "Give it validate_args=False")
    if name in _VALUE_SETS_SHAPE:
        raise lower.shape_from_values()


def reads_a_value() -> Refusal:
    return Refusal("branches on a tensor's value, or reads it as a number", "Use torch.where")


def _no_lowering(op: Op) -> Refusal:
    return Refusal(f"needs the op {op_name(op)}, which has no lowering", "Spell it with other ops")
