"""Observes a step, and notes the result of each op as a node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from unpadded import _torch
from unpadded._torch import Op, op_name
from unpadded.compiler import lower
from unpadded.compiler.ir import Node, Rate, build
from unpadded.compiler.record.capture import map_arguments, map_tensors, tensors_in
from unpadded.compiler.record.observer import (
    FROM_PYTHON,
    READS_ONLY_SHAPE,
    Captured,
    Observer,
    check_compilable,
)
from unpadded.compiler.record.opaque import BoundFunction, opaque_nodes
from unpadded.compiler.record.storages import Storages, literal_of, placeholder_for
from unpadded.compiler.record.trace import Lifted, Scalar
from unpadded.compiler.refusal import Line, Refusal, running_line

_COPIES = ("clone", "_to_copy")


class Recorder(Observer):
    """An op on constants is folded. Any other takes the first that applies: our decomposition,
    our primitive, an opaque node (for weights alone), and torch's decomposition.

    The scalars that are `lifted` are recorded as inputs, although torch computes with the floats.
    """

    def __init__(self, draw: lower.Draw, lifted: Lifted) -> None:
        super().__init__(draw)
        self.storages = Storages()
        self.lines: dict[Node, Line | None] = {}
        self.scalar_inputs: dict[Tensor, Captured] = {}
        self.uses: Counter[Scalar] = Counter()  # of each scalar, by the step's own ops
        self.casts: set[Node] = set()  # that the step itself asks for, in its forward pass
        self._lifted = lifted
        self._lowering: list[Op] = []
        for at, tensor in enumerate(dict.fromkeys(lifted.values())):
            node = placeholder_for(tensor, f"scalar {at}", Rate.WEIGHT)
            self.storages.write(tensor, node)
            self.scalar_inputs[tensor] = Captured(tensor, tensor, node)

    def declare(self, tensor: Tensor, node: Node, *, read_only: bool = False) -> None:
        super().declare(tensor, node, read_only=read_only)
        self.storages.write(tensor, node)

    def rate_of(self, value: Any) -> Rate:
        tensors = map(_torch.unwrapped, tensors_in(value))
        return max((self.storages.read(t).rate for t in tensors), default=Rate.CONSTANT)

    def note_opaque(
        self, call: BoundFunction, inputs: Sequence[Tensor], results: list[Tensor], linear: int
    ) -> None:
        nodes = opaque_nodes(self.storages, call, inputs, results, linear)
        for result, node in zip(results, nodes, strict=True):
            self.storages.write(result, node)
        super().note_opaque(call, inputs, results, linear)

    def note_filled(self, result: Tensor, items: list[Any]) -> None:
        tensors = (
            item if isinstance(item, Tensor) else self._fold(element.clone())
            for item, element in zip(items, result.flatten(), strict=True)
        )
        parts = [self.storages.read(tensor, None, result.dtype) for tensor in tensors]
        self.storages.write(result, build.concat(parts))
        super().note_filled(result, items)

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

    def _is_own(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor in self.storages

    def _dispatch(self, op: Op, args: Any, kwargs: Any) -> Any:
        if not self._lowering:
            return super()._dispatch(op, args, kwargs)
        if op_name(op) in FROM_PYTHON:
            return self._fold(args[0].clone())
        arguments = map_tensors(self._known, (args, kwargs))
        return self._record(op, arguments, arguments)

    def _run(self, op: Op, args: Any, kwargs: Any, rate: Rate) -> tuple[Any, Rate]:
        if op_name(op) not in FROM_PYTHON:
            lifted = map_arguments(float, self._lift, (args, kwargs))
            return self._record(op, (args, kwargs), lifted), rate
        if (source := self._lift(args[0])) is args[0]:
            return self._fold(source), rate
        self.storages.write(args[0], self.storages.read(source))
        return args[0], rate

    def _lift(self, value: Any) -> Any:
        scalar = Scalar(value)
        self.uses[scalar] += 1
        return self._lifted.get((scalar, self.uses[scalar]), value)

    def _record(self, op: Op, real: tuple[Any, Any], lifted: tuple[Any, Any]) -> Any:
        """torch runs `op` on the `real` arguments, and it is lowered on the `lifted` ones."""
        name, (args, kwargs), rate = op_name(op), real, self.rate_of(lifted)
        if (composite := self._as_composite(op, args, kwargs)) is not NotImplemented:
            return composite
        if lower.is_random(op):
            with self._lowering_of(op):
                return self._sample(op, *lifted)
        (check_compilable if self._lowering else self._check_compilable)(op, rate)
        if _torch.written_arguments(op):
            return self._write(op, real, lifted)
        result = op(*args, **kwargs)
        fresh = [tensor for tensor in tensors_in(result) if tensor not in self.storages]
        if "empty" in name.split("_"):
            return self._fold(result.zero_())
        if name in READS_ONLY_SHAPE:
            rate = self.rate_of(lifted[0][1:])
        if rate is Rate.CONSTANT:
            map_tensors(self._fold, fresh)
        elif fresh:
            self._lower(op, *lifted, result, rate)
        return result

    def _fold(self, tensor: Tensor) -> Tensor:
        self.storages.write(tensor, literal_of(tensor))
        return tensor

    def _as_composite(self, op: Op, args: Any, kwargs: Any) -> Any:
        # Autograd has already taken apart the composite ops that the step calls itself.
        if not self._lowering or op_name(op) in lower.DECOMPOSITIONS:
            return NotImplemented
        with self:
            return op.decompose(*args, **kwargs)

    def _write(self, op: Op, real: tuple[Any, Any], lifted: tuple[Any, Any]) -> Any:
        """An op that works in place, or has `out=`, is its pure form followed by a copy."""
        written, name, (args, kwargs) = _torch.written_arguments(op), op_name(op), lifted
        targets = self._written(op, args, kwargs)
        if name == "copy_":
            sources = [args[1]]
        else:
            pure = getattr(torch.ops.aten, name := name.removesuffix("_"), None)
            if pure is None or any(0 < at < len(args) for at, _ in written):
                raise _no_lowering(op)
            kwargs = {key: kwargs[key] for key in kwargs.keys() - dict(written).values()}
            # torch would read a lifted scalar as a number.
            is_lifted = len(tensors_in(lifted)) > len(tensors_in(real))
            with self._lowering_of(op):
                is_real = not _has_complex_numbers(lifted)
                ours = lower.DECOMPOSITIONS.get(name) if is_lifted and is_real else None
                result = ours(*args, **kwargs) if ours else NotImplemented
                sources = tensors_in(pure(*args, **kwargs) if result is NotImplemented else result)
        result = op(*real[0], **real[1])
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
        is_real = name in _COPIES or not _has_complex_numbers((args, kwargs, results))
        ours = lower.DECOMPOSITIONS.get(name) if is_real else lower.complex_decomposition(op)
        # For weights, torch's one call is cheaper than the matrix of a transform.
        is_left_whole = rate is Rate.WEIGHT and name.startswith("_fft")
        nodes = None if is_left_whole else self._decompose(op, ours, args, kwargs, result)
        if nodes is None and is_real and name in lower.PRIMITIVES:
            nodes = [lower.PRIMITIVES[name](self.storages.read, result, *args, **kwargs)]
            if name == "_to_copy" and not (self._lowering or self.in_backward):
                self.casts.update(nodes)
        if nodes is None and rate is Rate.WEIGHT:
            call = BoundFunction.of(name, op, args, kwargs, self.scalar_inputs)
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
                nodes.append(self.storages.read(0, real.shape, real.dtype))
            elif ours.numel() == real.numel():
                nodes.append(self.storages.read(ours, None, real.dtype))
            else:
                return None
        return nodes


def _has_complex_numbers(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return any(map(_has_complex_numbers, value.values() if isinstance(value, dict) else value))
    return value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _no_lowering(op: Op) -> Refusal:
    return Refusal(f"needs the op {op_name(op)}, which has no lowering", "Spell it with other ops")
