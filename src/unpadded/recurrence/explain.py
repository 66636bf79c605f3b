"""`explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unpadded.backends.triton import TritonLoop
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.compiler.stage.listing import summarize
from unpadded.recurrence.call import Call
from unpadded.steps.autocast import in_full_precision
from unpadded.steps.compiled import CompiledStep, compiled_step_for
from unpadded.steps.executable import resolve_backend
from unpadded.steps.flat_step import Step
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.frozen_runner import frozen_backend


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
    one. For a compiled step it lists the work before, in and after the loop, forward and backward,
    and on Triton the form that each loop runs in.
    """
    call = Call(step, xs, init, static, reverse, level)
    flat, batch = call.step, call.batch
    if isinstance(step, FrozenStep):
        step.runner.interface.matched(flat.trees, call.leaves)
        chosen, loop = frozen_backend(flat, backend), step.runner.program.loop
        heading = f'{flat.name} is frozen in {step.precision}, and runs on backend="{chosen}".'
        work = summarize(loop, loop.phases(lambda node: node.kind == "contract"))
        return Explanation(chosen, "\n  ".join([f"{heading}\nforward", *work]))
    with in_full_precision(flat, call.leaves) as leaves:
        compiled = compiled_step_for(flat, batch, leaves, backend)
    if isinstance(compiled, CompiledStep):
        chosen, refusal, details = compiled.backend, compiled.refusal, _passes(compiled)
    else:
        chosen, refusal = "eager", compiled
        details = ["There are no tokens, so there is nothing to compile."] * (batch.tokens == 0)
    if isinstance(refusal, Failure) and resolve_backend(backend) != "auto":
        raise refusal.as_error(flat.name, resolve_backend(backend), "eager")
    reason = [refusal.explain("leave it as it is")] if refusal else []
    lines = [f'{flat.name} runs on backend="{chosen}".', *reason, *details]
    if checkpoint:
        lines.append(
            f"The backward pass recomputes the forward pass, {checkpoint} steps at a time."
        )
    return Explanation(chosen, "\n".join(lines))


def _passes(compiled: CompiledStep) -> list[str]:
    executable = compiled.binding.executable
    program, lines = executable.program, []
    loops = {"forward": program.forward}
    if program.is_differentiable:
        loops["backward"] = executable.backward((True,) * len(program.cotangents)).loop
    for name, loop in loops.items():
        runner = executable.runner(compiled.backend, loop)
        summary = (
            [str(runner)] if isinstance(runner, Refusal) else summarize(runner.loop, runner.phases)
        )
        if isinstance(runner, TritonLoop):
            summary += runner.describe()
        lines += [name, *(f"  {line}" for line in summary)]
    return lines
