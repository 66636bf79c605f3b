"""Putting a scan into the graph that is being traced."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unpadded import _torch
from unpadded.compiler.ir import Rate, build
from unpadded.compiler.noise import draw_seeds
from unpadded.compiler.record import Arguments, Derived
from unpadded.compiler.refusal import Refusal
from unpadded.export import plain_ops
from unpadded.export.graph_program import GraphProgram, to_text
from unpadded.export.onnx_scan import Level, onnx_scan
from unpadded.ragged import Ragged, traced
from unpadded.steps.eager import Results
from unpadded.steps.executable import Executable, resolve_backend
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.frozen_runner import FrozenRunner
from unpadded.steps.graphs import operator
from unpadded.steps.graphs.recording import TracedStep, record
from unpadded.steps.graphs.routine import Routine
from unpadded.steps.signature import tokens_of
from unpadded.steps.warning import warn_of_fallback

_frozen_keys: weakref.WeakKeyDictionary[FrozenRunner, str] = weakref.WeakKeyDictionary()


class GraphBatch(NamedTuple):
    """A `Batch` whose offsets are a value of the graph."""

    offsets: Tensor
    reverse: bool
    device: torch.device

    @property
    def sequences(self) -> int:
        return self.offsets.shape[0] - 1


def run_in_graph(
    step: FlatStep,
    batch: GraphBatch,
    leaves: Arguments[Any],
    checkpoint: int | None = None,
    backend: str = "auto",
) -> Results:
    """Raises a `Refusal` if the step has no program."""
    if (backend := resolve_backend(backend)) == "eager":
        raise Refusal('is given backend="eager", and a graph cannot hold its Python')
    if isinstance(runner := getattr(step.function, "runner", None), FrozenRunner):  # a `FrozenStep`
        return _run_frozen(runner, step, batch, leaves)
    is_exporting, is_onnx = torch.compiler.is_exporting(), _torch.is_exporting_to_onnx()
    executable, weights = record(step, leaves, torch.is_grad_enabled() and not is_onnx)
    if executable.reads_weights:
        raise Refusal("reads a weight's value in Python, and a graph's weights have none")
    axes = _offsets_of_axes(executable.ragged_axes, leaves.statics)
    derived = [_derive(what, leaves, axes) for what in executable.trace.derived.values()]
    boundary = executable.boundary
    given = boundary.enter([*leaves.xs, *leaves.states, *tokens_of(leaves.statics), *weights])
    program = _program_of(step, executable, given, is_exporting)
    inputs, step.y_tree = given + derived, executable.y_tree
    if is_onnx:
        results = _as_onnx(program, batch, axes, inputs)
    elif is_exporting:
        program, inputs = _without_torch_functions(program, inputs)
        results = _as_operator(to_text(program), batch, axes, inputs, checkpoint)
    else:
        assert isinstance(step.function, TracedStep)
        if executable not in (keys := step.function.subgraph.notes):
            keys[executable] = _new_key(step, program, executable, backend, checkpoint)
        results = _as_operator(keys[executable], batch, axes, inputs, checkpoint)
    results = boundary.leave(results, batch)
    return results[len(leaves.states) :], results[: len(leaves.states)]


def _offsets_of_axes(axes: Sequence[int], statics: Sequence[Any]) -> dict[int, Ragged]:
    """The first static of each."""
    firsts: dict[int, Any] = {}
    for axis, static in zip(axes, statics, strict=True):
        if axis:
            first = firsts.setdefault(axis, static)
            totals = first.values.shape[0], static.values.shape[0]
            traced.check_same(first.offsets, static.offsets, totals)
    return firsts


def _level(offsets: Tensor, items: Any) -> Level:
    steps = traced.TracedSteps(offsets, items.shape[0], items.device)
    return Level(steps.lengths, steps.owners, steps.numbers)


def _derive(what: Derived, leaves: Arguments[Any], axes: dict[int, Ragged]) -> Tensor:
    if what.kind == "seeds":
        return draw_seeds(leaves.xs[0].shape[0], leaves.xs[0].device)
    level = _level(axes[what.ragged_axis].offsets, axes[what.ragged_axis].values)
    return level.lengths if what.kind == "lengths" else level.numbers


def _program_of(
    step: FlatStep, executable: Executable, given: Sequence[Tensor], is_exporting: bool
) -> GraphProgram:
    trace, arguments = executable.trace, len(executable.trace.arguments.leaves)
    features = executable.features[: len(trace.outputs)]
    program = GraphProgram(
        step.name, executable.program.forward, features, executable.nonempty, checks=trace.checks
    )
    if not torch.is_grad_enabled():
        return program
    wanted = [
        at for at, t in enumerate(given) if t.requires_grad or (is_exporting and at < arguments)
    ]
    return replace(program, backward=executable.program.backward, differentiable=wanted)


def _new_key(
    step: FlatStep,
    program: GraphProgram,
    executable: Executable,
    requested: str,
    checkpoint: int | None,
) -> str:
    with _torch.outside_the_graph():
        backend, refusal = executable.backend_for(requested)
        if refusal and requested != "auto":
            raise refusal.as_error(step.name, requested, "torch")
        if refusal:
            warn_of_fallback(step, backend, refusal)
        saves = backend == "native" and not checkpoint and bool(program.differentiable)
        return operator.key_for(Routine(program, backend, saves))


def _without_torch_functions(
    program: GraphProgram, inputs: list[Tensor]
) -> tuple[GraphProgram, list[Tensor]]:
    """Work on weights that has no lowering cannot be written as text, so the graph does it."""
    if program.backward:
        backward = program.backward((True,) * (len(program.features) + program.has_error_flag))
        if "opaque" not in {node.kind for node in (*program.forward.nodes, *backward.loop.nodes)}:
            return program, inputs
    loop = replace(program.forward, saved=[])
    opaque = [node for node in loop.nodes if node.kind == "opaque"]
    pairs = zip(loop.inputs, inputs, strict=True)
    values = {node: t.reshape(1, node.size) for node, t in pairs if node.rate is Rate.WEIGHT}
    plain_ops.evaluate(opaque, values, plain_ops.Rows(1, {}, inputs[0].device))
    given = {
        n: build.placeholder(f"opaque {at}", n.size, n.dtype, Rate.WEIGHT)
        for at, n in enumerate(opaque)
    }
    loop = loop.rewritten(partial(build.substitute, replacements=given))
    loop = replace(loop, inputs=[*loop.inputs, *given.values()])
    inputs = inputs + [values[node] for node in opaque]
    return replace(program, forward=loop, backward=None), inputs


def _run_frozen(
    runner: FrozenRunner, step: FlatStep, batch: GraphBatch, given: Arguments[Any]
) -> Results:
    frozen, interface = runner.program, runner.interface
    leaves, step.y_tree = interface.matched(step.trees, given), interface.y_tree
    axes = _offsets_of_axes(frozen.ragged_axes, leaves.statics)
    inputs = [t.detach() for t in (*leaves.xs, *leaves.states, *tokens_of(leaves.statics))]
    inputs = runner.boundary.enter(inputs)
    inputs += [_derive(what, leaves, axes) for what in frozen.derived]
    with _torch.outside_the_graph():
        program = runner.graph_program
    if _torch.is_exporting_to_onnx():
        results = _as_onnx(program, batch, axes, [*inputs, *frozen.weights])
    elif torch.compiler.is_exporting():
        inputs += frozen.weights
        results = _as_operator(to_text(program), batch, axes, inputs)
    else:
        if runner not in _frozen_keys:
            _frozen_keys[runner] = operator.key_for(Routine(program, weights=frozen.weights))
            weakref.finalize(runner, operator.forget, _frozen_keys[runner])
        results = _as_operator(_frozen_keys[runner], batch, axes, inputs)
    results, states = runner.boundary.leave(results, batch), len(leaves.states)
    return results[states:], step.trees[1].reorder(interface.trees[1], results[:states])


def _as_operator(
    text: str,
    batch: GraphBatch,
    axes: dict[int, Ragged],
    inputs: list[Tensor],
    checkpoint: int | None = None,
) -> Sequence[Tensor]:
    """The states, and then the ys."""
    offsets = [batch.offsets, *(static.offsets for static in axes.values())]
    return [*operator.scan(text, offsets, inputs, batch.reverse, checkpoint or 0)[:-1]]


def _as_onnx(
    program: GraphProgram, batch: GraphBatch, axes: dict[int, Ragged], inputs: list[Tensor]
) -> Sequence[Tensor]:
    loop, states = program.forward, len(program.forward.states)
    loop = replace(loop, emitted=loop.emitted[: len(program.features) - states], saved=[])
    levels = {axis: _level(static.offsets, static.values) for axis, static in axes.items()}
    inputs = [tensor.detach() for tensor in inputs]
    flat = onnx_scan(loop, inputs, _level(batch.offsets, inputs[0]), levels, batch.reverse)
    return [t.view(t.shape[0], *shape) for t, shape in zip(flat, program.features, strict=True)]
