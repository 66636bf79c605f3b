"""The tensors that a kernel reads and writes. It trusts their sizes, and checks nothing itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import overrides_ops
from unpadded.backends.batch import Batch, Shapes, count_of
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.plan.memory import totals_in_order
from unpadded.backends.invariants import Invariants
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.stage import Loop

Shape = tuple[int, ...]
Size = tuple[torch.dtype, int]  # in bytes

_strides = lru_cache(maxsize=1024)(row_major)
_size, _is_cpu = attrgetter("dtype", "nbytes"), attrgetter("is_cpu")


class Tensors:
    """A kernel is given a loop's inputs, then what it writes, then values derived from the inputs.

    It writes the states, what is emitted, and the totals. Most sums are totals as they stand.
    """

    def __init__(self, plan: KernelPlan) -> None:
        loop, totals = plan.loop, totals_in_order(plan.loop)

        def size(node: Node) -> int:
            return node.size // plan.lanes if node.rate > Rate.WEIGHT else node.size

        self._names = [node.name for node in loop.inputs]
        self._reads = [(n.dtype, count_of(n), size(n) * n.dtype.itemsize) for n in loop.inputs]
        first_sum = len(loop.states) + len(loop.emitted)
        # The position of the result whose shape each has, if it is one.
        results: list[int | None] = [*range(first_sum)]
        results += [first_sum + loop.sums.index(n) if n in loop.sums else None for n in totals]
        self._writes = [
            (node.dtype, at, count_of(node), size(node))
            for node, at in zip([*loop.states, *loop.emitted, *totals], results, strict=True)
        ]
        self.added_to = [
            at for at, node in enumerate(totals, first_sum) if node.rate is Rate.SEQUENCE
        ]
        rest: list[Any] = plan.memory.tensors[len(loop.inputs) + first_sum :]
        assert rest[: len(totals)] == totals
        self.prologue = Invariants(loop, rest[len(totals) :]) if rest[len(totals) :] else None
        self.epilogue = None if totals == loop.sums else Epilogue(loop, totals)

    def reads(self, batch: Batch) -> list[Size]:
        return [(dtype, batch.counts[count] * nbytes) for dtype, count, nbytes in self._reads]

    def writes(self, batch: Batch, shapes: Shapes) -> list[tuple[Shape, Shape, torch.dtype]]:
        """The shape, strides and dtype of each."""
        found = []
        for dtype, at, count, size in self._writes:
            shape = (batch.counts[count], size) if at is None else tuple(shapes[at])
            found.append((shape, _strides(shape), dtype))
        return found

    def checked(self, inputs: Sequence[Tensor], reads: list[Size]) -> Sequence[Tensor]:
        """The inputs in plain memory."""
        if list(map(_size, inputs)) != reads:
            pairs = zip(self._names, inputs, reads, strict=True)
            name = next(name for name, tensor, size in pairs if _size(tensor) != size)
            raise RuntimeError(f"{name} has changed its shape or dtype since the scan began.")
        return inputs if _are_plain(inputs) else [*map(in_plain_memory, inputs)]

    def derived(self, batch: Batch, inputs: Sequence[Tensor]) -> list[Tensor]:
        """From inputs that have been checked."""
        return [*map(Tensor.contiguous, self.prologue(batch, inputs, {}))] if self.prologue else []


class Epilogue:
    """Turns what a kernel has written, which ends in these `totals`, into its loop's results."""

    def __init__(self, loop: Loop, totals: Sequence[Node]) -> None:
        self.totals, self.first = totals, len(loop.states) + len(loop.emitted)
        self._sums = Invariants(loop, loop.sums)

    def __call__(
        self, batch: Batch, inputs: Sequence[Tensor], written: list[Tensor], shapes: Shapes
    ) -> list[Tensor]:
        first = self.first
        totals = dict(zip(self.totals, written[first:], strict=True))
        sums = zip(self._sums(batch, inputs, totals), shapes[first:], strict=True)
        return written[:first] + [t if t.shape == shape else t.reshape(shape) for t, shape in sums]


def in_plain_memory(tensor: Tensor) -> Tensor:
    if _are_plain([tensor]):
        return tensor
    if overrides_ops(type(tensor)):  # whose `copy_` may return another tensor without memory
        raise RuntimeError(
            f"A {type(tensor).__name__} has taken the place of a tensor that the scan saved. "
            'Native code cannot read it: pass backend="eager".'
        )
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return (
        all(map(_is_cpu, tensors))
        and all(map(Tensor.is_contiguous, tensors))
        and all(map(Tensor.data_ptr, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )
