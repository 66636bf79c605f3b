"""`CompiledStep`, and the one way that any call finds one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from unpadded import _torch
from unpadded._tracing import is_graphing
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments, is_intercepting
from unpadded.compiler.refusal import Circumstance, Failure, Refusal, is_about_values, is_users_own
from unpadded.compiler.stage.precision import PRECISIONS
from unpadded.errors import CompileError
from unpadded.ragged import checked_offsets
from unpadded.steps.autocast import in_full_precision
from unpadded.steps.autograd import run_differentiably
from unpadded.steps.cache import look_up
from unpadded.steps.eager import Results, run_eagerly, run_first_step
from unpadded.steps.executable import Binding, resolve_backend
from unpadded.steps.flat_step import FlatStep, Step, single_step_call
from unpadded.steps.freezing import frozen_program
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.padding import NeedsPadding, Padding
from unpadded.steps.pinned import Pinned
from unpadded.steps.signature import signature_of, tokens_of
from unpadded.steps.warning import warn_of_fallback, warn_once

_IS_WATCHED = "runs under torch.func, forward-mode AD, tracing, or a function or dispatch mode"


class CompiledStep:
    """A step, its program, and the weights that the program is to read. `compile` makes one.

    Calling it runs one step, and it may be given to whatever takes a step. Its attribute `backend`
    names the backend that runs it.
    """

    def __init__(
        self,
        step: FlatStep,
        binding: Binding,
        requested: str,
        keeps_effects: bool,
        pinned: Pinned | None = None,
    ) -> None:
        """A `scan` of a plain callable makes one for that call alone, with nothing `pinned`.

        :meta private:
        """
        self.__wrapped__, self.step, self.binding = step.function, step, binding
        self.requested, self.keeps_effects = requested, keeps_effects  # as `look_up` was asked
        self.pinned = pinned
        # The backend that runs it, and why a faster one does not.
        self.backend, self.refusal = binding.executable.backend_for(requested)
        if self.refusal and requested != "auto":
            raise self.refusal.as_error(step.name, requested, "torch")

    def __call__(self, x: Any, state: Any, static: Any = None) -> tuple[Any, Any]:
        """One step for each row: `(y, state)`, with gradients."""
        if is_graphing() or is_intercepting():  # it becomes a part of what calls it
            return self.__wrapped__(x, state, *(() if static is None else (static,)))
        step, batch, given = single_step_call(self, x, state, static)
        with in_full_precision(step, given) as leaves:
            compiled = compiled_step_for(step, batch, leaves, backend := self.requested)
            if isinstance(compiled, CompiledStep):
                warn_of_shortfalls(compiled)
                return step.build(*compiled.run(batch, leaves))
            with falling_back(step, compiled, backend):
                return step.build(*run_eagerly(step, batch, leaves))

    def freeze(self, precision: str = "float32") -> FrozenStep:
        """A step for inference on the CPU, with a packed copy of the weights as they are now.

        Args:
            precision: Of the operands of products with weights: `"float32"`, which leaves them as
                they are, `"bfloat16"` or `"int8"`. In int8, each row of activations and each output
                column of a weight has its own scale. All else keeps its dtype.

        Raises:
            CompileError: The native backend cannot run this step.
        """
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise ValueError(
                f"precision must be one of {', '.join(PRECISIONS)}, but is {precision!r}."
            )
        assert self.pinned
        try:
            if self.step.padding:
                action = "has a state or a y along a ragged static, and so a loop for each length"
                raise Refusal(action)
            binding = self.pinned.for_inference()
            return FrozenStep(frozen_program(self.pinned.interface, binding, precision))
        except Refusal as refusal:
            reason = refusal.explain("use it as it is")
            raise CompileError(f"{self.step.name} cannot be frozen. {reason}") from None

    def source(self) -> str:
        """The forward loop as text: LLVM IR, Triton kernels, or else a list of ops."""
        return self.binding.executable.forward(self.backend.replace("eager", "torch")).source()

    def __repr__(self) -> str:
        return f'CompiledStep({self.step.name}, backend="{self.backend}")'

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A CompiledStep holds machine code, and cannot be copied or pickled. Copy the step "
            "that it was made from, and compile that."
        )

    def run(self, batch: Batch, leaves: Arguments[Any], recomputes: bool = False) -> Results:
        """With `recomputes`, nothing is saved, and the backward pass first runs forward again.

        :meta private:
        """
        if (prepared := self.inputs(batch, leaves)) is None:
            return run_eagerly(self.step, batch, leaves)  # for the step itself to raise its error
        (batch, inputs), executable = prepared, self.binding.executable
        try:
            results = run_differentiably(self, batch, inputs, recomputes)
        except Exception as error:
            if not is_about_values(error):
                raise
            return self._run_past_an_error(batch, leaves, error)
        if executable.trace.error_flag and _is_set(results.pop()):
            return self._run_past_an_error(batch, leaves, None)
        if not executable.boundary.is_direct:
            results = [*executable.boundary.leave(results, batch)]
        return results[len(leaves.states) :], results[: len(leaves.states)]

    def inputs(self, batch: Batch, leaves: Arguments[Any]) -> tuple[Batch, list[Tensor]] | None:
        """The batch with its ragged axes, and the program's inputs up to those that are derived.

        `None` if a static has an empty sequence that the step would refuse.

        :meta private:
        """
        step, (executable, tensors, scalars, _, needs_real_call, _) = self.step, self.binding
        step.y_tree = executable.y_tree
        if any(executable.ragged_axes):
            pairs = zip(executable.ragged_axes, leaves.statics, strict=True)
            offsets = {axis: checked_offsets(static) for axis, static in pairs if axis}
            if not all(np.diff(offsets[axis]).all() for axis in executable.nonempty):
                return None
            batch = Batch(batch.offsets, batch.reverse, batch.device, offsets)
        if needs_real_call:
            devices = [batch.device] * (batch.device.type == "cuda")
            with torch.random.fork_rng(devices, enabled=bool(executable.trace.noise)):
                run_first_step(step, batch, leaves)
        statics = tokens_of(leaves.statics) if leaves.statics else ()
        inputs = [*leaves.xs, *leaves.states, *statics, *tensors, *scalars]
        return batch, inputs if executable.boundary.is_direct else executable.boundary.enter(inputs)

    def _run_past_an_error(
        self, batch: Batch, leaves: Arguments[Any], error: Exception | None
    ) -> Results:
        """Only the step's Python knows what follows an error: it may have an `except` for it."""
        try:
            results = run_eagerly(self.step, batch, leaves)
        except Exception as own:
            # For these, torch has several types and wordings.
            if error and is_about_values(own) and not is_users_own(own):
                raise error from None
            raise
        warn_of_fallback(self.step, "eager", Refusal("meets an error in this batch, and goes on"))
        return results


def unwrapped(step: Step, backend: str) -> tuple[Step, Pinned | None, str, bool]:
    """The step to look up, what pins it, the backend that is meant, and `keeps_effects`."""
    pinned = None
    if type(held := step) is CompiledStep:  # whose private copy is then the step
        step, pinned = held.__wrapped__, held.pinned
        backend = held.requested if backend == "auto" else backend
    backend = resolve_backend(backend)
    return step, pinned, backend, backend == "auto" and not pinned


def compiled_step_for(
    step: FlatStep, batch: Batch, leaves: Arguments[Any], backend: str
) -> CompiledStep | Refusal | None:
    """Or why it has none. `None` is for a call that is eager and has nothing to explain."""
    step.function, pinned, backend, keeps_effects = unwrapped(step.function, backend)
    # A scan within a step that is being recorded becomes part of that step.
    if backend == "eager" or batch.tokens == 0 or is_intercepting():
        answer: Any = None
    elif _torch.is_transforming():
        answer = Circumstance(_IS_WATCHED)
    else:
        answer = binding_for(step, batch, leaves, keeps_effects, pinned)
    if type(answer) is Binding:
        return CompiledStep(step, answer, backend, keeps_effects)
    if pinned:
        pinned.interface.matched(step.trees, leaves)
    if answer and backend != "auto" and not isinstance(answer, Failure):
        raise answer.as_error(step.name, backend, "eager")
    return answer  # type: ignore[no-any-return]


def binding_for(
    step: FlatStep,
    batch: Batch,
    leaves: Arguments[Any],
    keeps_effects: bool,
    pinned: Pinned | None = None,
) -> Binding | Refusal | None:
    """It gives `step` a padding, if that turns out to need one."""
    answer: Any = signature_of(step, batch, leaves)
    if type(answer) is tuple:
        if pinned:
            answer = pinned.look_up(step, answer, batch, leaves)
        else:
            answer = look_up(step, answer, batch, leaves, keeps_effects)
    if type(answer) is not NeedsPadding or step.padding:
        return answer  # type: ignore[no-any-return]
    if not (padding := Padding.of(leaves.states, leaves.statics)):
        return Refusal("has a Ragged in its state that lies along no static", "Use a dense state")
    step.padding = padding
    return binding_for(step, batch, leaves, keeps_effects, pinned)


def warn_of_shortfalls(compiled: CompiledStep) -> None:
    step, lost = compiled.step, compiled.binding.stores_results
    if compiled.refusal:
        warn_of_fallback(step, compiled.backend, compiled.refusal)
    if lost:
        warn_once(
            step,
            f"{step.name} {lost.action}, but is compiled, and so stores nothing there. "
            f'{lost.advice}, or pass backend="eager".',
        )


@contextmanager
def falling_back(step: FlatStep, refusal: Refusal | None, backend: str) -> Iterator[None]:
    """Around the eager run. A failure waits for it, since the step's own error would say more."""
    if refusal and not isinstance(refusal, (Circumstance, Failure)):
        warn_of_fallback(step, "eager", refusal)
    yield
    if isinstance(refusal, Failure):
        if resolve_backend(backend) != "auto":
            raise refusal.as_error(step.name, resolve_backend(backend), "eager")
        warn_of_fallback(step, "eager", refusal)


def _is_set(flags: Tensor) -> bool:
    return not flags.is_meta and bool(flags.any())
