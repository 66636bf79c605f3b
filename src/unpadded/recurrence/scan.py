"""`scan`."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from unpadded._torch import is_any_autocast_enabled, is_profiling
from unpadded._tracing import is_dynamo_compiling, is_graphing, whole
from unpadded.compiler.record import Arguments, is_intercepting
from unpadded.recurrence import warm
from unpadded.recurrence.call import Call
from unpadded.recurrence.checkpoint import in_chunks, run_eagerly_twice, without_empty_sequences
from unpadded.recurrence.in_graph import scan_for_export, scan_under_dynamo
from unpadded.steps.autocast import in_full_precision
from unpadded.steps.compiled import (
    CompiledStep,
    compiled_step_for,
    falling_back,
    warn_of_shortfalls,
)
from unpadded.steps.eager import Results, run_eagerly
from unpadded.steps.flat_step import Step
from unpadded.steps.frames import key_and_leaves
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.frozen_runner import FrozenRunner, frozen_backend


def scan(
    step: Step,
    xs: Any,
    init: Any,
    *,
    static: Any = None,
    reverse: bool = False,
    level: int = -1,
    checkpoint: int | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Runs `step` along every sequence of `xs`, and returns `(ys, final)`.

    >>> xs = Ragged.from_list([[1, 2, 3], [], [4]])
    >>> ys, final = scan(lambda x, total: (total + x, total + x), xs, torch.tensor([0, 0, 10]))
    >>> ys.tolist(), final.tolist()
    ([[1, 3, 6], [], [14]], [6, 0, 14])

    The result is that of this loop, although the step is given many sequences at once, a row each:

        for i in range(len(xs)):
            state = init[i]
            for t, x in enumerate(xs[i]):
                ys[i][t], state = step(x, state)
            final[i] = state

    Gradients reach `xs`, `init`, `static` and every tensor that the step captures.

    Args:
        step: `step(x, state) -> (y, state)`, in plain PyTorch. It is compiled at the first
            call, and again when a Python value that it reads has changed, but for most floats.
        xs: A `Ragged`, a dense `[batch, steps, ...]` tensor, or a tuple, list or dict of those
            with the same lengths.
        init: The first state: any such tree of tensors or `Ragged`s, with a row for each sequence.
        static: What stays the same at every step: a row for each sequence, or as a `Ragged`, a
            whole sequence to attend to. With it, the call is `step(x, state, static)`.
        reverse: Starts each sequence at its own last token. `ys` keeps the order of `xs`.
        level: The ragged level to step through: 0 is the outermost, and -1 the innermost. `final`
            keeps the levels above it, and the step is given those below it as a `Ragged`.
        checkpoint: Keeps one state every so many steps, and recomputes the rest in backward.
        backend: `"native"` is the compiled loop on the CPU, `"torch"` is the compiled program in
            torch ops on any device, and `"eager"` calls the step itself. `"auto"` takes the first
            of those that can run the step, and warns if the step is the reason for a slower one.
            `"triton"` is the compiled loop on a GPU, and is used only when it is named.

    Raises:
        CompileError: The backend that was named cannot run this step.
    """
    if checkpoint is not None and (type(checkpoint) is not int or checkpoint < 1):
        raise ValueError(f"checkpoint must be a positive number of steps, not {checkpoint!r}.")
    key = None
    if is_graphing():
        options = {"reverse": reverse, "level": level, "checkpoint": checkpoint, "backend": backend}
        if result := _in_a_graph(step, xs, init, static, options):
            return result
    elif level == -1 and not is_any_autocast_enabled():
        if type(step) is FrozenStep and backend == "auto":
            return _scan_by_form(step, xs, init, static, bool(reverse))
        if static is None and checkpoint is None and type(level) is int:
            key, parts = warm.take_apart(xs, init, bool(reverse))
            if (form := warm.forms.get(key)) and (result := form.run(step, backend, *parts)):
                return result
    call = Call(step, xs, init, static, reverse, level)
    if not is_any_autocast_enabled():
        return call.result(*_run(call, call.leaves, checkpoint, backend, key))
    with in_full_precision(call.step, call.leaves) as leaves:
        return call.result(*_run(call, leaves, checkpoint, backend))


@whole
def _in_a_graph(
    step: Step, xs: Any, init: Any, static: Any, options: dict[str, Any]
) -> tuple[Any, Any] | None:
    if not is_graphing():  # the graph has broken here
        return scan(step, xs, init, static=static, **options)
    trace = scan_under_dynamo if is_dynamo_compiling() else scan_for_export
    return trace(step, xs, init, static, options)  # type: ignore[no-any-return]


def _run(
    call: Call, leaves: Arguments[Any], checkpoint: int | None, backend: str, key: Hashable = None
) -> Results:
    step, batch = call.step, call.batch
    if type(step.function) is FrozenStep:
        return _run_frozen(step.function.runner, call, leaves, backend)
    if checkpoint and not (batch.tokens and torch.is_grad_enabled() and not is_intercepting()):
        checkpoint = None
    compiled = compiled_step_for(step, batch, leaves, backend)
    if isinstance(compiled, CompiledStep):
        warn_of_shortfalls(compiled)
        if checkpoint:
            return in_chunks(partial(compiled.run, recomputes=True), checkpoint, batch, leaves)
        if leaves.statics:
            return without_empty_sequences(compiled.run, batch, leaves)
        if key:
            warm.remember(key, call, compiled)
        return compiled.run(batch, leaves)
    label = (
        torch.profiler.record_function if is_profiling() and not is_intercepting() else nullcontext
    )
    with falling_back(step, compiled, backend), label(f"unpadded.scan({step.name})"):
        if checkpoint:
            return in_chunks(partial(run_eagerly_twice, step), checkpoint, batch, leaves)
        return run_eagerly(step, batch, leaves)


def _scan_by_form(
    frozen: FrozenStep, xs: Any, init: Any, static: Any, reverse: bool
) -> tuple[Any, Any]:
    """A stream comes in dense chunks of one shape, and only the first needs to be checked."""
    key, tensors = key_and_leaves(xs, init, static)
    key = key and (key, reverse, torch.get_num_threads())
    if (form := frozen.forms.get(key)) and (result := form.run(tensors)):
        return result
    call, loop = Call(frozen, xs, init, static, reverse, -1), frozen.runner.loop
    results = _run_frozen(frozen.runner, call, call.leaves, "auto")
    if key and frozen.runner.program.has_plain_frames and loop.runs_alone(call.batch):
        frozen.remember(key, loop, call.batch, call.step.trees, call.leaves, call.dense_shape)
    return call.result(*results)


def _run_frozen(runner: FrozenRunner, call: Call, leaves: Arguments[Any], backend: str) -> Results:
    if (backend := frozen_backend(call.step, backend)) == "eager":
        return run_eagerly(call.step, call.batch, leaves)
    run = partial(runner.run, call.step, runner=runner.in_torch_ops if backend == "torch" else None)
    if leaves.statics:
        return without_empty_sequences(run, call.batch, leaves)
    return run(call.batch, leaves)
