"""A step's program, with the backends that have made it ready to run."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unpadded import _torch
from unpadded._cached import cached
from unpadded._tree import Tree
from unpadded.backends.batch import Batch, Runner, Shapes
from unpadded.backends.torch_ops import TorchLoop
from unpadded.backends.triton import TritonLoop
from unpadded.compiler.ir import Node
from unpadded.compiler.record import (
    READS_WEIGHTS,
    OpStream,
    Recording,
    Sample,
    Trace,
    in_carriers,
    record_for_any_batch,
)
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.compiler.stage import Backward, Loop, Program
from unpadded.compiler.stage.inference import single_step, table_products, tabulated
from unpadded.steps.boundary import Boundary, Crossing
from unpadded.steps.compiling import compiling
from unpadded.steps.flat_step import FlatStep, as_failure


def cpu_backend() -> Any:
    """It is imported only now, so that everything else works where LLVM does not."""
    try:
        return importlib.import_module("unpadded.backends.cpu")
    except (ImportError, OSError) as error:
        raise Refusal(f"cannot become native code on this system ({error})") from None


_CPU = torch.device("cpu")
BACKENDS: dict[str, Callable[[Loop], Runner]] = {
    "native": lambda loop: cpu_backend().LanedLoop(loop, compiling),
    "torch": TorchLoop,
    "triton": TritonLoop,
}
_WORTH_A_TABLE = 2**22  # multiply-adds saved, which repay the torch ops that make one
_NAMES = ("auto", *BACKENDS, "eager")


def resolve_backend(backend: str) -> str:
    """`backend`, or for "auto", what the environment says that it means."""
    name = "backend"
    if backend == "auto":
        name, backend = "UNPADDED_BACKEND", os.environ.get("UNPADDED_BACKEND") or "auto"
    if backend not in _NAMES:
        raise ValueError(f"{name} must be one of {', '.join(_NAMES)}, but is {backend!r}.")
    return backend


@dataclass(eq=False)
class Executable:
    """It holds nothing of the user's, so it can be cached, and shared by steps that are alike."""

    trace: Trace
    program: Program
    device: torch.device
    y_tree: Tree
    features: list[torch.Size]  # of a row of each of the program's results
    ragged_axes: Sequence[int]  # of each static, or 0
    nonempty: list[int]  # the ragged axes that the step would refuse an empty sequence of
    boundary: Boundary
    reads_weights: bool  # as Python values, so that only a rehearsal shows that it still fits
    _runners: dict[tuple[str, Loop], Runner | Refusal] = field(default_factory=dict)
    _backwards: dict[tuple[bool, ...], Backward] = field(default_factory=dict)
    _searches: dict[int, Any] = field(default_factory=dict)  # by the rows of their largest table
    _siblings: dict[str, Executable] = field(default_factory=dict)  # by their precision
    launches: dict[Hashable, Any] = field(default_factory=dict, init=False)  # by a call's form

    @cached
    def is_direct(self) -> bool:
        """Whether its loop takes just the step's arguments and tensors, and gives its results."""
        return self.boundary.is_direct and not (self.trace.derived or self.trace.error_flag)

    def result_shapes(self, batch: Batch) -> Shapes:
        states = len(self.program.states)
        return [
            (batch.sequences if at < states else batch.tokens, *features)
            for at, features in enumerate(self.features)
        ]

    def in_precision(self, precision: str) -> Executable:
        self._siblings.setdefault(self.program.precision, self)
        if precision not in self._siblings:
            with compiling():
                program = Program(self.trace, precision)
            sibling = replace(self, program=program, _runners={}, _backwards={}, _searches={})
            self._siblings.setdefault(precision, sibling)
        return self._siblings[precision]

    def backward(self, given: tuple[bool, ...]) -> Backward:
        if given not in self._backwards:
            with compiling():
                self._backwards[given] = self.program.backward(given)
        return self._backwards[given]

    def runner(self, backend: str, loop: Loop) -> Runner | Refusal:
        if (backend, loop) not in self._runners:
            try:
                with compiling():
                    if (backend, loop) not in self._runners:  # or another thread has made it
                        self._runners[backend, loop] = BACKENDS[backend](loop)
            except Refusal as refusal:
                self._runners[backend, loop] = refusal.without_frames()
        return self._runners[backend, loop]

    @cached
    def _table_products(self) -> list[tuple[int, int]]:
        return table_products(self.program.forward)

    def search(self, tokens: int) -> Any:
        """For about so many tokens, which repay multiplying an embedding of as many rows whole."""
        tables = [rows for rows, work in self._table_products if tokens * work > _WORTH_A_TABLE]
        most = max((rows for rows in tables if rows <= tokens), default=0)
        if most not in self._searches:
            with compiling():
                cpu, loop = cpu_backend(), single_step(tabulated(self.program.forward, most))
                step = cpu.NativeLoop(loop, is_single_step=True)
                self._searches[most] = cpu.NativeSearch(step, len(self.program.states))
        return self._searches[most]

    def forward(self, backend: str) -> Runner:
        """On a backend that `backend_for` has given."""
        return self.runner(backend, self.program.forward)  # type: ignore[return-value]

    def backend_for(self, requested: str) -> tuple[str, Refusal | None]:
        """The backend that was named, or for "auto" the fastest. With what ruled out the first."""
        is_cpu = self.device == _CPU
        backend = requested if requested != "auto" else "native" if is_cpu else "torch"
        runner: Runner | Refusal
        if backend == "eager":
            return backend, None
        if backend == "native" and not is_cpu:
            runner = Refusal(f"runs on {self.device}, and the native loop only on the CPU")
        elif isinstance(runner := self.runner(backend, self.program.forward), TritonLoop):
            runner = runner.refusal_on(self.device) or runner
        return ("torch", runner) if isinstance(runner, Refusal) else (backend, None)


class Binding(NamedTuple):
    """An executable, and what one step gives it."""

    executable: Executable
    tensors: list[Tensor]  # the step's own, which are the program's first weights
    scalars: list[Tensor]  # the floats that have become inputs, which are its last
    fingerprint: Hashable  # of the step's ops and floats
    needs_real_call: bool  # whether the step's Python has to run too, for what it stores
    stores_results: Refusal | None  # what it would store at each step, but will not

    def in_precision(self, precision: str) -> Binding:
        return self._replace(executable=self.executable.in_precision(precision))


def compile_executable(step: FlatStep, sample: Sample) -> tuple[Executable, list[Tensor], OpStream]:
    """With the weights that it was recorded with, and the ops that it was recorded from."""
    step, nonempty = step.like(step.function), set[int]()
    with as_failure():
        recording = record_for_any_batch(step.on_tensors(nonempty), sample)
        check_tensors(recording.captured, sample.device)
        # An accelerator has half precision of its own.
        program = Program(trace := in_carriers(recording, widens=sample.device == _CPU))
    boundary = _boundary(step, recording, trace)
    features = [torch.Size((2,) * c.dtype.is_complex + (c.shape or ())) for c in boundary.results]
    features += [torch.Size()] * bool(trace.error_flag)
    assert step.y_tree is not None
    executable = Executable(
        trace,
        program,
        sample.device,
        step.y_tree,
        features,
        sample.ragged_axes,
        [*nonempty],
        boundary,
        (READS_WEIGHTS,) in recording.stream.ops,
    )
    return executable, recording.captured, step.completed(recording.stream, nonempty)


def _boundary(step: FlatStep, recording: Recording, trace: Trace) -> Boundary:
    def crossing(tensor: Tensor, node: Node, *place: Any) -> Crossing:
        shape = None if node in trace.weights else tuple(tensor.shape[1:])
        return Crossing(tensor.dtype, node.dtype, shape, *place)

    xs, states, _ = map(len, trace.arguments)
    axes = dict(enumerate(step.padding.state_axes if step.padding else (), xs))
    nodes = zip(recording.trace.inputs, [*trace.arguments.leaves, *trace.weights], strict=False)
    inputs = [
        crossing(recording.inputs[old], new, axes.get(at, 0)) for at, (old, new) in enumerate(nodes)
    ]
    ys = [
        Crossing(y.dtype, node.dtype, tuple(y.shape[1:]), axis, is_per_token=True)
        for y, node, axis in zip(recording.outputs, trace.ys, step.y_axes, strict=False)
    ]
    return Boundary(inputs, [*inputs[xs : xs + states], *ys])


def check_tensors(tensors: Sequence[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if _torch.overrides_ops(type(tensor)):
            action = f"uses a {type(tensor).__name__}, a subclass that has to see every op"
            raise Refusal(action, "Use plain tensors")
        if tensor.device != device and not (tensor.is_cpu and tensor.dim() == 0):
            action = f"reads a tensor on {tensor.device}, while its inputs are on {device}"
            raise Failure(action, "Move it before the scan")
