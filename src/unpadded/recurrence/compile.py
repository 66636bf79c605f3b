"""`compile`."""

from __future__ import annotations

from typing import Any

from unpadded.compiler.refusal import Failure, Refusal
from unpadded.errors import CompileError
from unpadded.steps.autocast import in_full_precision
from unpadded.steps.compiled import CompiledStep, binding_for, warn_of_shortfalls
from unpadded.steps.eager import run_first_step
from unpadded.steps.executable import Binding, resolve_backend
from unpadded.steps.flat_step import Step, single_step_call
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.pinned import Pinned


def compile(
    step: Step,
    x: Any,
    state: Any,
    static: Any = None,
    *,
    backend: str = "auto",
    precision: str = "float32",
) -> CompiledStep:
    """Compiles `step` for arguments like these, and returns it as an object that is a step too.

    >>> gain = torch.tensor(2.0)
    >>> compiled = compile(lambda x, h: (h, gain * h + x), torch.zeros(1), torch.zeros(1))
    >>> compiled(torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0]))[1]
    tensor([21., 42.])
    >>> up.scan(compiled, torch.ones(1, 3), torch.zeros(1))[1]
    tensor([7.])

    Its weights are the step's own tensors: it reads them at each call, and gradients reach them.
    Its Python values, `training` included, stay as they are now, on every backend. So a call
    checks nothing but its arguments. The clock, files and the environment are not Python values,
    and a step to be compiled should not read them.

    Args:
        step: As for `scan`.
        x: An example of one step's input, `[batch, ...]`, or a tree of those. With `state` and
            `static`, it gives the trees, feature shapes and dtypes. The batch size means nothing.
        state: An example of the state.
        static: An example of the static input, if the step takes one.
        backend: As for `scan`, and what `"auto"` will mean for the result.
        precision: `"float32"`, which computes in the dtypes of the step's tensors, or
            `"bfloat16"`, which rounds the operands of products with weights and of their
            gradients. Sums, states and results keep their dtypes. It is faster only on a processor
            with bfloat16 instructions. An eager run, and a torch graph, round nothing.

    Raises:
        CompileError: The step cannot be compiled.
    """
    if precision not in ("float32", "bfloat16"):
        raise ValueError(
            f'precision must be "float32" or "bfloat16", but is {precision!r}. '
            "For int8, freeze the step."
        )
    if isinstance(step, FrozenStep):
        raise CompileError(f"{step!r} is compiled already. Use it as it is.")
    function = step.__wrapped__ if isinstance(step, CompiledStep) else step
    (flat, batch, given), backend = (
        single_step_call(function, x, state, static, True),
        resolve_backend(backend),
    )
    with in_full_precision(flat, given) as leaves:
        answer = binding_for(flat, batch, leaves, keeps_effects=False)
        if answer is None or isinstance(answer, Failure):  # lazy modules, or the step's own error
            run_first_step(flat, batch, leaves)
            answer = answer or binding_for(flat, batch, leaves, keeps_effects=False)
        try:
            if not isinstance(answer, Binding):
                raise (
                    answer or Refusal("has a lazy module that it does not call")
                ).without_frames()
            answer = answer.in_precision(precision)
            pinned = Pinned(flat, batch, leaves, answer)
        except Refusal as refusal:
            reason = refusal.explain("give it to scan as it is")
            raise CompileError(f"{flat.name} cannot be compiled. {reason}") from None
    compiled = CompiledStep(flat.like(pinned.function), answer, backend, False, pinned)
    warn_of_shortfalls(compiled)
    return compiled
