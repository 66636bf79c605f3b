"""`scan`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from unpadded._torch import is_any_autocast_enabled, is_profiling
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments, is_swapping
from unpadded.ragged import Ragged
from unpadded.recurrence.call import Call
from unpadded.recurrence.choice import choose
from unpadded.recurrence.eager import Results, run_eagerly
from unpadded.recurrence.fallback import warn_once
from unpadded.recurrence.pieces import in_chunks, run_eagerly_twice, without_empty_sequences
from unpadded.recurrence.precision import in_full_precision
from unpadded.recurrence.shortcut import take_shortcut
from unpadded.recurrence.step import FlatStep, Step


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
        step: `step(x, state) -> (y, state)`, in plain PyTorch. It is recorded and compiled at the
            first call, so its Python side effects happen only then.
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
    if torch.compiler.is_dynamo_compiling():  # which could only get in the way
        options = {"static": static, "reverse": reverse, "level": level, "checkpoint": checkpoint}
        uncompiled: Step = torch.compiler.disable(scan)
        return uncompiled(step, xs, init, **options, backend=backend)
    is_plain = static is None and checkpoint is None and type(level) is int and level == -1
    if (
        is_plain
        and type(xs) is Ragged
        and (done := take_shortcut(step, xs, init, reverse, backend))
    ):
        return done
    call = Call(step, xs, init, static, reverse, level)
    if checkpoint is not None and (type(checkpoint) is not int or checkpoint < 1):
        raise ValueError(f"checkpoint must be a positive number of steps, not {checkpoint!r}.")
    if is_any_autocast_enabled():
        with in_full_precision(call):
            return _scan(call, checkpoint, backend)
    return _scan(call, checkpoint, backend)


def _scan(call: Call, checkpoint: int | None, backend: str) -> tuple[Any, Any]:
    step, batch, leaves = call.step, call.batch, call.leaves
    if checkpoint and batch.tokens and torch.is_grad_enabled() and not is_swapping():
        results = in_chunks(partial(_run, step, backend, True), checkpoint, batch, leaves)
    elif leaves.statics:
        results = without_empty_sequences(partial(_run, step, backend, False), batch, leaves)
    else:
        results = _run(step, backend, False, batch, leaves)
    return call.result(*results)


def _run(
    step: FlatStep, backend: str, recomputes: bool, batch: Batch, leaves: Arguments[Any]
) -> Results:
    choice = choose(step, batch, leaves, backend)
    if choice.refusal and choice.is_avoidable:
        warn_once(step, choice.backend, choice.refusal)
    if choice.compiled:
        return choice.compiled.run(recomputes)
    run = run_eagerly_twice if recomputes else run_eagerly
    if not is_profiling() or is_swapping():
        return run(step, batch, leaves)
    with torch.profiler.record_function(f"unpadded.scan({step.name})"):
        return run(step, batch, leaves)
