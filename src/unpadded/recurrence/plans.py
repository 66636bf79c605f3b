"""Compiling a step."""

from __future__ import annotations

import pickle
import random
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from unpadded import _torch
from unpadded._tree import Tree
from unpadded.backends.batch import Runner
from unpadded.backends.torch_ops import TorchLoop
from unpadded.backends.triton import TritonLoop
from unpadded.compiler.guards import Fingerprint, fingerprint, look_everywhere, places_of
from unpadded.compiler.record import (
    Arguments,
    Positions,
    Sample,
    Trace,
    record,
    record_for_any_batch,
    with_values,
)
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Backward, Loop, Program
from unpadded.ragged import Ragged
from unpadded.ragged.any_length import AnyLength
from unpadded.ragged.container import unchecked
from unpadded.recurrence.counters import Counters
from unpadded.recurrence.eager import made_up_row
from unpadded.recurrence.work import Work


def _native_loop(loop: Loop) -> Runner:
    try:  # only now, so that everything else works where LLVM does not
        from unpadded.backends.cpu import NativeLoop
    except (ImportError, OSError) as error:
        raise Refusal(f"cannot become native code on this system ({error})") from None
    return NativeLoop(loop)


BACKENDS: dict[str, Callable[[Loop], Runner]] = {
    "native": _native_loop,
    "torch": TorchLoop,
    "triton": TritonLoop,
}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

# Nodes are interned, and recording patches torch: one thread compiles at a time.
compiling = _torch.lock_that_survives_fork()


@dataclass(eq=False)
class Plan:
    """A compiled step. It holds no tensor of the user's."""

    trace: Trace
    program: Program
    # Where its weights are among the tensors of the step's fingerprint, or as `~at`, its floats.
    weights: list[int]
    y_tree: Tree
    features: list[torch.Size]  # of a row of each state, and then of each y
    nonempty: list[int]  # the memories that the step would refuse an empty sequence of
    _runners: dict[tuple[str, Loop], Runner | Refusal] = field(default_factory=dict)

    def weights_in(self, found: Fingerprint) -> list[Tensor]:
        return [
            found.tensors[at] if at >= 0 else as_input(found.floats[~at]) for at in self.weights
        ]

    def backward(self, given: tuple[bool, ...]) -> Backward:
        with compiling:
            return self.program.backward(given)

    def in_torch_ops(self) -> Runner:
        """The forward loop on the backend that can run any."""
        runner = self.runner("torch", self.program.forward)
        assert not isinstance(runner, Refusal)
        return runner

    def runner(self, backend: str, loop: Loop) -> Runner | Refusal:
        if (backend, loop) not in self._runners:
            with compiling:
                try:
                    runner: Runner | Refusal = BACKENDS[backend](loop)
                except Refusal as refusal:
                    runner = _without_frames(refusal)
                self._runners.setdefault((backend, loop), runner)
        return self._runners[backend, loop]


def compile_plan(work: Work, floats: Collection[int] = ()) -> Plan | Refusal:
    """`floats` are those of the step's fingerprint that are to be inputs, and not constants."""
    has_grad, hidden = torch.is_grad_enabled(), _torch.without_saved_tensor_hooks()
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad), hidden:
            return _compile(work, floats)
    except Refusal as refusal:
        return _without_frames(refusal)
    except Exception as error:
        if _is_out_of_memory(error):  # which says nothing about the next call
            raise
        return Failure(f"fails while it is recorded ({type(error).__name__}: {error})")


class Failure(Refusal):
    """The step raised an exception, or is likely to. It may or may not do so by itself."""


def _is_out_of_memory(error: Exception) -> bool:
    is_cpus = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpus or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def _compile(work: Work, floats: Collection[int]) -> Plan:
    function, levels = work.step.function, dict[Positions, AnyLength]()

    def step(given: Arguments[Tensor], ragged_axes: Sequence[Positions | None]) -> Any:
        statics: list[Any] = list(given.statics)
        for at, positions in enumerate(ragged_axes):
            if positions:
                level: Any = levels.setdefault(positions, AnyLength(positions, _refuse_lengths))
                statics[at] = unchecked(statics[at], level)
        ys, states = work.step(given.xs, given.states, statics)
        if any(isinstance(y, Ragged) for y in ys):
            raise Refusal("returns a Ragged as y", "Reduce it along its steps")
        return ys, states

    _check_tensors(work.tensors.leaves, work.batch.device)
    parts = ([with_values(t if len(t) else made_up_row(t)) for t in part] for part in work.tensors)
    rows = int(np.count_nonzero(np.diff(work.batch.offsets)))
    sample = Sample(Arguments(*parts), work.step.names(), work.ragged_axes, rows)
    generators = [p.value for p in places_of(function).all if type(p.value) in _GENERATORS]
    unused, counters = pickle.dumps(generators), Counters(function)
    recording, numbers = record_for_any_batch(step, sample), {}
    if pickle.dumps(generators) != unused:
        raise Refusal("draws random numbers from Python or NumPy", "Use torch's random functions")
    counters.check(lambda: record(step, sample))
    _check_tensors(recording.captured, work.batch.device)
    if floats:
        places, usual = places_of(function), recording.outputs
        numbers = {at: as_input(places.floats[at]) for at in floats}
        # Torch would warn of what the step does with a tensor where the user has put a float.
        with places.replacing_floats(numbers), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            recording = record_for_any_batch(step, sample)
        torch.testing.assert_close(recording.outputs, usual, equal_nan=True)
        if len(fingerprint(function).floats) != len(places.floats):
            raise Refusal("stores floats of its own, which moves those that are inputs")
    trace = recording.trace
    assert work.step.y_tree is not None
    return Plan(
        trace,
        Program(trace),
        _locate(function, recording.captured, numbers),
        work.step.y_tree,
        [t.shape[1:] for t in (*work.tensors.states, *recording.outputs[: len(trace.ys)])],
        [positions.ragged_axis for positions, level in levels.items() if level.needs_tokens],
    )


def _check_tensors(tensors: Sequence[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if _torch.overrides_ops(type(tensor)):
            action = f"uses a {type(tensor).__name__}, a subclass that has to see every op"
            raise Refusal(action, "Use plain tensors")
        if tensor.device != device and not (tensor.is_cpu and tensor.dim() == 0):
            action = f"reads a tensor on {tensor.device}, while its inputs are on {device}"
            raise Failure(action, "Move it before the scan")


def as_input(number: float) -> Tensor:
    """With no axes, a float64 tensor takes on the other operand's dtype, as the number would."""
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _refuse_lengths() -> NoReturn:
    action = "does more along the steps of a ragged static input than to broadcast and reduce"
    raise Refusal(action, "Do that before the scan, or use softmax, sum, mean or amax,")


def _locate(
    step: Callable[..., Any], weights: list[Tensor], numbers: dict[int, Tensor]
) -> list[int]:
    for _ in range(2):
        positions = {id(tensor): at for at, tensor in enumerate(fingerprint(step).tensors)}
        positions |= {id(tensor): ~at for at, tensor in numbers.items()}
        if all(id(weight) in positions for weight in weights):
            return [positions[id(weight)] for weight in weights]
        look_everywhere(step)
    action = "reads a tensor that is not among its attributes, its closure or its globals"
    raise Refusal(action, "Keep the tensor in one of those")


def _without_frames(refusal: Refusal) -> Refusal:
    """A traceback would keep the step, and so the model, alive."""
    return type(refusal)(refusal.action, refusal.advice, refusal.line)
