"""`scan` under `torch.compile` and `torch.export`, where the lengths are data."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from unpadded._tracing import one_node
from unpadded._tree import Tree, flatten
from unpadded.compiler.record import HALF, Arguments, is_intercepting
from unpadded.compiler.refusal import Refusal, callers_level
from unpadded.errors import CompileError, FallbackWarning
from unpadded.ragged import Ragged, traced
from unpadded.recurrence.call import Call
from unpadded.steps.compiled import CompiledStep
from unpadded.steps.eager import run_eagerly
from unpadded.steps.flat_step import Step
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.graphs import GraphBatch, run_in_graph, trace_step


class GraphCall(Call):
    """Its checks of the lengths become a part of the graph."""

    def _offsets_of(self, leaf: Ragged) -> Any:
        return leaf.offsets, leaf.values.shape[0]

    def _equal_offsets(self, batch: int, steps: int) -> Any:
        return traced.equal_offsets(batch, steps), batch * steps

    def _new_batch(self, reverse: bool, device: torch.device) -> Any:
        levels: Any = self._levels
        return GraphBatch(levels[-1][0], reverse, device)

    def _difference(self, first: Any, second: Any) -> str | None:
        if len(first) != len(second):
            return super()._difference(first, second)
        for (ours, our_total), (theirs, their_total) in zip(first, second, strict=True):
            traced.check_same(ours, theirs, (our_total, their_total))
        return None


def scan_under_dynamo(step: Any, xs: Any, init: Any, static: Any, options: dict[str, Any]) -> Any:
    """Dynamo traces this function itself."""
    device = flatten(xs)[0][0].device.type
    if torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            xs, init, static = _widened((xs, init, static))
            return scan_under_dynamo(step, xs, init, static, options)
    if isinstance(step, CompiledStep):
        step, options = _unpinned(step, options)
    if not isinstance(step, FrozenStep):
        step = trace_step(step, _examples, xs, init, static, options["level"])
    return _scan_in_graph(step, xs, init, static, **options)


def scan_for_export(step: Any, xs: Any, init: Any, static: Any, options: dict[str, Any]) -> Any:
    """`None` if the step has no program, but the batch is so fixed that it can be unrolled."""
    if isinstance(step, CompiledStep):
        step, options = _unpinned(step, options)
    try:
        return _scan_in_graph(step, xs, init, static, **options)
    except CompileError as error:
        sizes = [leaf.shape[:2] for leaf in flatten((xs, init, static))[0]]
        if not all(type(size) is int for pair in sizes for size in pair):
            raise
        if options["backend"] != "eager":
            warnings.warn(f"unrolling a scan, since {error}", FallbackWarning, callers_level())
        return None


def _unpinned(step: CompiledStep, options: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    backend = step.requested if options["backend"] == "auto" else options["backend"]
    return step.__wrapped__, {**options, "backend": backend}


def _widened(trees: Any) -> Any:
    leaves, tree = flatten(trees)
    return tree.build([leaf.float() if leaf.dtype in HALF else leaf for leaf in leaves])


def _examples(
    xs: Any, init: Any, static: Any, level: int
) -> tuple[tuple[Tree, ...], Arguments[Any]]:
    call = GraphCall(_examples, xs, init, static, False, level)
    return call.step.trees, call.leaves


@one_node
def _scan_in_graph(
    step: Step, xs: Any, init: Any, static: Any, reverse: bool, level: int, **options: Any
) -> tuple[Any, Any]:
    if is_intercepting():  # it is within a traced step, and becomes a part of that
        inner = Call(step, xs, init, static, reverse, level)
        return inner.result(*run_eagerly(inner.step, inner.batch, inner.leaves))
    call = GraphCall(step, xs, init, static, reverse, level)
    batch: Any = call.batch
    try:
        return call.result(*run_in_graph(call.step, batch, call.leaves, **options))
    except Refusal as refusal:
        reason = refusal.explain("scan it outside the graph")
        raise CompileError(f"{call.step.name} cannot be put in a graph. {reason}") from None
