"""`explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage.listing import summarize
from unpadded.recurrence.bridge import Compiled
from unpadded.recurrence.call import Call
from unpadded.recurrence.choice import choose
from unpadded.recurrence.precision import in_full_precision
from unpadded.recurrence.step import Step


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    text: str

    def __repr__(self) -> str:
        return self.text


def explain(
    step: Step,
    xs: Any,
    init: Any,
    *,
    static: Any = None,
    reverse: bool = False,
    level: int = -1,
    checkpoint: int | None = None,
    backend: str = "auto",
) -> Explanation:
    """Reports how `scan` would run with these arguments.

        print(up.explain(cell, xs, init))

    The report has the backend, which is also its attribute `backend`, and what blocked a faster
    one. For a compiled step it lists the work before, in and after the loop, forward and backward.
    """
    call = Call(step, xs, init, static, reverse, level)
    with in_full_precision(call):
        choice = choose(call.step, call.batch, call.leaves, backend)
    lines = [f'{call.step.name} runs on backend="{choice.backend}".']
    if choice.refusal:
        lines.append(choice.refusal.explain("leave it as it is"))
    elif call.batch.tokens == 0:
        lines.append("There are no tokens, so there is nothing to compile.")
    if choice.compiled:
        lines += _passes(choice.compiled)
    if checkpoint:
        lines.append(
            f"The backward pass recomputes the forward pass, {checkpoint} steps at a time."
        )
    return Explanation(choice.backend, "\n".join(lines))


def _passes(compiled: Compiled) -> list[str]:
    program, lines = compiled.plan.program, []
    loops = {"forward": program.forward}
    if program.is_differentiable:
        loops["backward"] = compiled.plan.backward((True,) * len(program.cotangents)).loop
    for name, loop in loops.items():
        runner = compiled.plan.runner(compiled.backend, loop)
        summary = (
            [str(runner)] if isinstance(runner, Refusal) else summarize(runner.loop, runner.phases)
        )
        lines += [name, *(f"  {line}" for line in summary)]
    return lines
