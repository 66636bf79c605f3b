"""Running a search natively, or else finding what to call for each token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unpadded._torch import is_autocasting
from unpadded._tree import flatten
from unpadded.backends.batch import Batch
from unpadded.backends.decoding import Strategy, Trail
from unpadded.compiler.record import Arguments
from unpadded.compiler.refusal import Refusal
from unpadded.export import LeafType
from unpadded.recurrence.scan import scan
from unpadded.steps.autograd import derive
from unpadded.steps.compiled import (
    CompiledStep,
    compiled_step_for,
    falling_back,
    warn_of_shortfalls,
)
from unpadded.steps.executable import resolve_backend
from unpadded.steps.flat_step import FlatStep, Step, single_tokens
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.frozen_runner import frozen_backend
from unpadded.steps.warning import warn_of_fallback

_USUAL_LENGTH = 128  # the most that `max_length` is trusted to say about the work ahead


class Found(NamedTuple):
    trail: Trail
    states: Sequence[Tensor]  # the last ones, if there is no beam
    dtype: torch.dtype  # of the scores
    needs_gradients: bool  # which the native search does not give


class Stepwise(NamedTuple):
    step: FlatStep  # to be called for each token
    context: AbstractContextManager[None] = nullcontext()  # which explains a fallback


def dispatch(
    step: FlatStep, leaves: Arguments[Any], strategy: Strategy, backend: str
) -> Found | Stepwise:
    function, batch = step.function, single_tokens(leaves.xs[0])
    if type(function) is FrozenStep:
        backend = frozen_backend(step, backend)
        if backend == "native":
            return _search_frozen(function, step, batch, leaves, strategy) or Stepwise(step)
        return Stepwise(step) if backend == "eager" else _through_scan(step, backend)
    if type(function) is CompiledStep and backend == "auto":
        backend = function.requested
    backend = resolve_backend(backend)
    if not all(leaf.is_cpu for leaf in leaves.leaves) or is_autocasting(batch.device):
        if backend not in ("auto", "eager"):
            return _through_scan(step, backend)
        backend = "eager"  # since a token at a time, the other backends gain nothing
    if backend in ("torch", "triton"):
        return _through_scan(step, backend)
    wants_gradients = torch.is_grad_enabled()
    with torch.no_grad() if wants_gradients else nullcontext():
        return _search_live(step, batch, leaves, strategy, backend, wants_gradients)


def _search_live(
    given: FlatStep,
    batch: Batch,
    leaves: Arguments[Any],
    strategy: Strategy,
    backend: str,
    wants_gradients: bool,
) -> Found | Stepwise:
    step = given.like(given.function)  # which becomes the Python of a `CompiledStep`
    compiled = compiled_step_for(step, batch, leaves, backend)
    if not isinstance(compiled, CompiledStep) or compiled.refusal:
        refusal = compiled.refusal if isinstance(compiled, CompiledStep) else compiled
        return Stepwise(step, falling_back(step, refusal, backend))
    warn_of_shortfalls(compiled)
    executable, prepared = compiled.binding.executable, compiled.inputs(batch, leaves)
    trace, boundary = executable.trace, executable.boundary
    ys = [y.leaf_type for y in boundary.results[len(leaves.states) :]]
    if not (prepared and _are_log_probs(step, ys, strategy)):
        return Stepwise(step)
    batch, inputs = prepared
    needs_gradients = wants_gradients and any(tensor.requires_grad for tensor in inputs)
    if needs_gradients and trace.noise:  # scoring the winners again would draw other noise
        return _through_scan(given, backend)
    inputs += [derive(what, batch) for what in trace.derived.values()]
    tokens = batch.sequences * (strategy.beam or 1) * min(strategy.max_length, _USUAL_LENGTH)
    if result := executable.search(tokens)(batch, inputs, strategy):
        return Found(
            result[0], boundary.leave(result[1] or (), batch), trace.ys[0].dtype, needs_gradients
        )
    return Stepwise(step, _past_an_error(step))


def _search_frozen(
    frozen: FrozenStep, step: FlatStep, batch: Batch, leaves: Arguments[Any], strategy: Strategy
) -> Found | None:
    runner, interface = frozen.runner, frozen.runner.interface
    if not all(isinstance(state, Tensor) for state in leaves.states):
        return None
    batch, inputs = runner.inputs(step, batch, leaves)
    if not _are_log_probs(step, interface.ys, strategy):
        return None
    search, weights = runner.search
    if not (result := search(batch, inputs + weights, strategy)):
        return None
    trail, states = result
    states = states and step.trees[1].reorder(
        interface.trees[1], runner.boundary.leave(states, batch)
    )
    return Found(trail, states, interface.ys[0].carrier.dtype, False)


def _are_log_probs(step: FlatStep, ys: Sequence[LeafType], strategy: Strategy) -> bool:
    """If they are not, the stepwise search says what is wrong."""
    assert step.y_tree
    if step.y_tree.container is not None or len(shape := ys[0].features) != 1:
        return False
    return bool(ys[0].dtype.is_floating_point and (strategy.eos or 0) < (shape[0] or 0))


@contextmanager
def _past_an_error(step: FlatStep) -> Iterator[None]:
    """Only the step's Python knows what follows an error: it may have an `except` for it."""
    yield
    warn_of_fallback(step, "eager", Refusal("meets an error in this batch, and goes on"))


def _through_scan(step: FlatStep, backend: str) -> Stepwise:
    return Stepwise(step.like(partial(_scan_one_token, step.function, backend)))


def _scan_one_token(
    step: Step, backend: str, token: Tensor, state: Any, static: Any = None
) -> tuple[Any, Any]:
    ys, state = scan(step, token.unsqueeze(1), state, static=static, backend=backend)
    leaves, tree = flatten(ys)
    return tree.build([y[:, 0] for y in leaves]), state
