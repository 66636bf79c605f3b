"""Running a step and its backward pass on made-up rows, to observe or to record it."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from unpadded._torch import differentiate
from unpadded.compiler import lower, noise
from unpadded.compiler.ir import Node, Rate, ancestors, build
from unpadded.compiler.record.interceptors import intercept
from unpadded.compiler.record.observer import Observer
from unpadded.compiler.record.positions import Positions, pooled
from unpadded.compiler.record.recorder import Recorder
from unpadded.compiler.record.storages import is_inexact, placeholder_for
from unpadded.compiler.record.trace import Arguments, Derived, Lifted, OpStream, Recording, Trace
from unpadded.compiler.refusal import Refusal

PROBE_ROWS = 3

AnObserver = TypeVar("AnObserver", bound=Observer)
Tensors = Sequence[Tensor]
# Gives the ys and the next states. A ragged static has the `Positions` at its index.
TensorStep = Callable[[Arguments[Tensor], Sequence[Positions | None]], tuple[Tensors, Tensors]]


class Sample(NamedTuple):
    """Valid arguments, of any number of rows. A ragged static has its flat tokens."""

    tensors: Arguments[Tensor]
    names: Arguments[str]
    ragged_axes: Sequence[int]  # of each static, or 0
    rows: int  # that the first step of the real batch has
    device: torch.device  # of the real batch
    lifted: Lifted = MappingProxyType({})


class Observation(NamedTuple):
    stream: OpStream
    outputs: list[Tensor]
    gradients: list[Tensor]  # of the arguments
    from_rows: WeakSet[UntypedStorage]  # all that it computed from more than weights


def probe_lengths(axis: int) -> list[int]:
    """Each ragged axis gets a total of its own, by which a tensor's size tells where it belongs."""
    return [2, 1, 3 * axis - 2]


def probe_rows(axis: int) -> int:
    """How many rows a tensor has in the recorded batch. A ragged axis has one for each position."""
    return sum(probe_lengths(axis)) if axis else PROBE_ROWS


def observe(step: TensorStep, sample: Sample, is_single: bool = False) -> Observation:
    """Runs a batch of `PROBE_ROWS` rows or a single one, and builds no graph."""
    run = _Run(step, sample, Observer, is_single)
    # Copies, so that a storage among `from_rows` lives on only if the step has kept it.
    outputs = [output.detach().clone() for output in run.outputs]
    gradients = [g.clone() for node, g in run.gradients.items() if node.rate > Rate.WEIGHT]
    from_rows = (storage for storage, rate in run.observer.rates.items() if rate > Rate.WEIGHT)
    return Observation(run.stream, outputs, gradients, WeakSet(from_rows))


def record(step: TensorStep, sample: Sample, batch: Recording | None = None) -> Recording:
    """Records a batch of `PROBE_ROWS` rows, or once that is done, the one row that is compiled."""
    run = _Run(step, sample, partial(Recorder, lifted=sample.lifted), batch is not None, batch)
    recorder, ys = run.observer, len(run.outputs) - len(run.arguments.states)
    recorder.check_no_gradient_escapes(run.outputs)
    uses = Counter((batch or run).stream.scalars)
    if any(recorder.uses[scalar] != uses[scalar] for scalar, _ in sample.lifted):
        raise Refusal("uses a float where it cannot be an input")
    results = [recorder.storages.read(output) for output in run.outputs]
    if any(node.ragged_axis for node in results):
        action = "takes the tokens of a ragged static input for rows"
        raise Refusal(action, "Reduce along dim=1")
    gradients = {n: _summed_for(n, recorder.storages.read(g)) for n, g in run.gradients.items()}
    failures = {recorder.storages.read(check.failures): check.line for check in recorder.checks}
    failures = {node: line for node, line in failures.items() if not node.is_zero}
    flags = (build.reduce("amax", node, 1, node.size, 1) for node in failures)
    errors = [build.pool("amax", flag) if flag.ragged_axis else flag for flag in flags]

    roots = build.substitute([*results, *gradients.values(), *errors], run.noise)
    used = {*ancestors(roots), *gradients}
    captured = (*recorder.captured.values(), *recorder.scalar_inputs.values())
    weights = [weight for weight in captured if weight.node in used]
    trace = Trace(
        arguments=run.arguments,
        weights=[weight.node for weight in weights],
        derived={node: what for node, what in run.derived.items() if node in used},
        noise=run.noise,
        ys=results[:ys],
        next_states=results[ys:],
        cotangents=run.cotangents,
        gradients=gradients,
        error_flag=reduce(partial(build.apply, "maximum"), errors) if errors else None,
        checks=list(dict.fromkeys(str(line) for line in failures.values() if line)),
    )
    return Recording(
        trace=trace,
        captured=[weight.original for weight in weights],
        stream=run.stream,
        inputs=run.inputs | {weight.node: weight.stand_in for weight in weights},
        outputs=run.outputs,
        gradients=run.gradients,
        lines=recorder.lines,
        owners={axis: positions.owners for axis, positions in run.positions.items()},
        ragged_axes=run.ragged_axes,
        casts=recorder.casts,
        nbytes=recorder.storages.nbytes,
    )


def _summed_for(source: Node, gradient: Node) -> Node:
    return build.spread(gradient, source.ragged_axis) if source.ragged_axis else pooled(gradient)


def call_step(
    observer: Observer,
    step: TensorStep,
    arguments: Arguments[Tensor],
    positions: Sequence[Positions | None],
) -> list[Tensor]:
    """The ys, and then the next states."""
    xs, states, statics = arguments
    with observer.observing(sys._getframe(), partial(intercept, observer)):
        # The step may work in place on what it is given, and may return one tensor twice.
        ys, next_states = step(Arguments(_clones(xs), _clones(states), statics), positions)
        return _clones([*ys, *next_states])


def call_backward(
    observer: Observer, pairs: Sequence[tuple[Tensor, Tensor]], sources: Tensors
) -> Sequence[Tensor | None]:
    """The gradients of `sources`, from pairs of an output and its cotangent."""
    observer.in_backward = True
    with observer.observing(sys._getframe(), partial(intercept, observer)):
        return differentiate(pairs, sources)


class _Run(Generic[AnObserver]):
    """`batch` is the recording of a batch, which comes before that of a single row."""

    def __init__(
        self,
        step: TensorStep,
        sample: Sample,
        new_observer: Callable[[lower.Draw], AnObserver],
        is_single: bool,
        batch: Recording | None = None,
    ) -> None:
        self.sample, self.is_single, self.batch = sample, is_single, batch
        self.device = sample.tensors.xs[0].device
        self.observer = observer = new_observer(self._draw)
        self.generator = np.random.default_rng(0)
        self.inputs: dict[Node, Tensor] = {}
        self.ragged_axes: dict[str, int] = {}
        self.derived: dict[Node, Derived] = {noise.SEED: Derived("seeds")}
        self.noise: dict[Node, Node] = {}
        self.numbers: dict[int, Node] = {}
        self.positions = {m: self._positions(m) for m in sorted(set(sample.ragged_axes) - {0})}
        self.arguments = self._arguments()

        given = Arguments(*([self.inputs[node] for node in part] for part in self.arguments))
        positions = [self.positions.get(axis) for axis in sample.ragged_axes]
        self.outputs = call_step(observer, step, given, positions)
        self.generator = np.random.default_rng(1)  # whatever the step has drawn
        self.cotangents = [self._cotangent(at) for at in range(len(self.outputs))]
        self.gradients = self._differentiate()
        observer.log("gradients", [(node.name, g) for node, g in self.gradients.items()])
        tensors = [captured.original for captured in observer.captured.values()]
        self.stream = OpStream(tuple(observer.ops), tuple(observer.scalars), tensors)

    def _declare(self, tensor: Tensor, name: str, rate: Rate, axis: int = 0) -> Node:
        self.ragged_axes[name] = axis
        node = placeholder_for(tensor, name, rate, axis * self.is_single)
        self.observer.declare(tensor, node, read_only=rate is Rate.SEQUENCE)
        self.inputs[node] = tensor
        return node

    def _positions(self, axis: int) -> Positions:
        lengths = [1] if self.is_single else probe_lengths(axis)
        positions = Positions(self.observer, axis, lengths, self.device)
        lengths_node = self._declare(positions.lengths, f"lengths {axis}", Rate.SEQUENCE)
        numbers = self._declare(positions.numbers, f"positions {axis}", Rate.SEQUENCE, axis)
        self.derived |= {
            lengths_node: Derived("lengths", axis),
            numbers: Derived("positions", axis),
        }
        self.numbers[axis] = numbers
        return positions

    def _argument(self, tensor: Tensor, name: str, rate: Rate, axis: int = 0) -> Node:
        rows = 1 if self.is_single else probe_rows(axis)
        leaf = tensor.detach()[torch.arange(rows, device=self.device) % len(tensor)].contiguous()
        # Whatever the initial state is, a later one may need a gradient. It is often all zeros.
        is_state = rate is Rate.STEP and is_inexact(leaf)
        if is_state:
            leaf += 0.1 * self._random(leaf.shape, leaf.dtype)
        leaf.requires_grad_((is_state or tensor.requires_grad) and torch.is_grad_enabled())
        return self._declare(leaf, name, rate, axis)

    def _random(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        numbers = self.generator.uniform(0.01, 0.99, shape)
        if dtype.is_complex:
            numbers = numbers + 1j * self.generator.uniform(0.01, 0.99, shape)
        return torch.as_tensor(numbers, device="cpu").to(self.device, dtype)

    def _draw(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if self.observer.in_backward:
            raise Refusal("draws random numbers in its backward pass")
        name, size = f"noise {len(self.noise)}", shape.numel()
        axis = self._axis_of_noise(name, size)
        with self.observer.pausing():
            tensor = self._random(shape, dtype)
            node = self._declare(tensor, name, Rate.TOKEN, axis)
            first = 2 * sum(earlier.size for earlier in self.noise)
            self.noise[node] = noise.uniform(first, size, dtype, self.numbers.get(axis))
        return tensor

    def _axis_of_noise(self, name: str, size: int) -> int:
        if not self.batch:
            return 0
        in_batch = next((node.size for node in self.batch.inputs if node.name == name), None)
        for axis in (0, *self.positions):
            if in_batch == size * probe_rows(axis):
                self.batch.ragged_axes[name] = axis
                return axis
        raise Refusal("shares random numbers among the rows of the batch", "Draw some for each row")

    def _arguments(self) -> Arguments[Node]:
        tensors, names, ragged_axes, *_ = self.sample
        statics = zip(tensors.statics, names.statics, ragged_axes, strict=True)
        return Arguments(
            [self._argument(*x, Rate.TOKEN) for x in zip(tensors.xs, names.xs, strict=True)],
            [self._argument(*s, Rate.STEP) for s in zip(tensors.states, names.states, strict=True)],
            [self._argument(t, name, Rate.SEQUENCE, axis) for t, name, axis in statics],
        )

    def _cotangent(self, at: int) -> Node | None:
        output, is_state = self.outputs[at], at >= len(self.outputs) - len(self.arguments.states)
        # An empty sequence hands its last state's gradient to its first, whatever the step does.
        if not (output.requires_grad or (is_state and is_inexact(output))):
            return None
        value = self._random(output.shape, output.dtype) - 0.5
        return self._declare(value, f"gradient {at}", Rate.STEP if is_state else Rate.TOKEN)

    def _differentiate(self) -> dict[Node, Tensor]:
        self.inputs |= {each.node: each.stand_in for each in self.observer.captured.values()}
        sources = {node: leaf for node, leaf in self.inputs.items() if leaf.requires_grad}
        pairs = zip(self.outputs, self.cotangents, strict=True)
        given = [(output, self.inputs[cotangent]) for output, cotangent in pairs if cotangent]
        gradients = call_backward(self.observer, given, list(sources.values()))
        return {node: g for node, g in zip(sources, gradients, strict=True) if g is not None}


def _clones(tensors: Tensors) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]
