"""Running a step and its backward pass under a recorder."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from unpadded._torch import differentiate
from unpadded.compiler import noise
from unpadded.compiler.ir import Node, Rate, ancestors, build
from unpadded.compiler.record.interceptors import interceptors
from unpadded.compiler.record.positions import Positions, pooled
from unpadded.compiler.record.recorder import Recorder
from unpadded.compiler.record.storages import refuse_gradients
from unpadded.compiler.record.trace import Arguments, Derived, Recording, Trace
from unpadded.compiler.refusal import Refusal

PROBE_ROWS = 3

Tensors = Sequence[Tensor]
# Gives the ys and the next states. A ragged static has the `Positions` at its index.
FlatStep = Callable[[Arguments[Tensor], Sequence[Positions | None]], tuple[Tensors, Tensors]]


class Sample(NamedTuple):
    """Valid arguments of one row. A ragged static has one position."""

    tensors: Arguments[Tensor]
    names: Arguments[str]
    ragged_axes: Sequence[int]  # of each static, or 0
    rows: int  # that the first step of the real batch has


def probe_lengths(axis: int) -> list[int]:
    """Each ragged axis gets a total of its own, by which a tensor's size tells where it belongs."""
    return [2, 1, 3 * axis - 2]


def probe_rows(axis: int) -> int:
    """How many rows a tensor has in the recorded batch. A ragged axis has one for each position."""
    return sum(probe_lengths(axis)) if axis else PROBE_ROWS


def record(step: FlatStep, sample: Sample, batch: Recording | None = None) -> Recording:
    """Records a batch of `PROBE_ROWS` rows, or once that is done, the one row that is compiled."""
    return _Run(sample, batch).run(step)


class _Run:
    """One recording. With `batch`, the recording of a batch that came first, it is of one row."""

    def __init__(self, sample: Sample, batch: Recording | None) -> None:
        self.sample, self.batch = sample, batch
        self.device = sample.tensors.xs[0].device
        self.recorder = Recorder(self._draw)
        self.generator = torch.Generator().manual_seed(0)
        self.inputs: dict[Node, Tensor] = {}
        self.ragged_axes: dict[str, int] = {}
        self.derived: dict[Node, Derived] = {noise.SEED: Derived("seeds")}
        self.noise: dict[Node, Node] = {}
        self.numbers: dict[int, Node] = {}
        self.positions = {m: self._positions(m) for m in sorted(set(sample.ragged_axes) - {0})}

    def _declare(self, tensor: Tensor, name: str, rate: Rate, axis: int = 0) -> Node:
        self.ragged_axes[name] = axis
        node = build.placeholder(name, tensor.numel(), tensor.dtype, rate, axis * bool(self.batch))
        self.recorder.declare(tensor, node, read_only=rate is Rate.SEQUENCE)
        self.inputs[node] = tensor
        return node

    def _positions(self, axis: int) -> Positions:
        lengths = [1] if self.batch else probe_lengths(axis)
        positions = Positions(self.recorder, axis, lengths, self.device)
        lengths_node = self._declare(positions.lengths, f"lengths {axis}", Rate.SEQUENCE)
        numbers = self._declare(positions.numbers, f"positions {axis}", Rate.SEQUENCE, axis)
        self.derived |= {
            lengths_node: Derived("lengths", axis),
            numbers: Derived("positions", axis),
        }
        self.numbers[axis] = numbers
        return positions

    def _argument(self, tensor: Tensor, name: str, rate: Rate, axis: int = 0) -> Node:
        rows = 1 if self.batch else probe_rows(axis)
        leaf = tensor.detach()[torch.arange(rows, device=self.device) % len(tensor)].contiguous()
        # Whatever the initial state is, a later one may need a gradient. It is often all zeros.
        is_state = rate is Rate.STEP and leaf.is_floating_point()
        if is_state:
            leaf += 0.1 * self._random(leaf.shape, leaf.dtype)
        leaf.requires_grad_((is_state or tensor.requires_grad) and torch.is_grad_enabled())
        return self._declare(leaf, name, rate, axis)

    def _random(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        unit = torch.rand(shape, generator=self.generator, device="cpu")
        return (0.01 + 0.98 * unit).to(self.device, dtype)

    def _draw(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if self.recorder.in_backward:
            raise Refusal("draws random numbers in its backward pass")
        name, size = f"noise {len(self.noise)}", shape.numel()
        axis = self._axis_of_noise(name, size)
        with self.recorder.pausing():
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

    def run(self, step: FlatStep) -> Recording:
        recorder, inputs, arguments = self.recorder, self.inputs, self._arguments()
        ys, next_states = self._call(step, arguments)
        outputs = [*ys, *next_states]
        recorder.check_no_gradient_escapes(outputs)
        cotangents = [self._cotangent(t, at, at >= len(ys)) for at, t in enumerate(outputs)]
        gradients = self._differentiate(outputs, cotangents)
        refuse_gradients(inputs[node] for node in arguments.leaves)

        results = [recorder.storages.read(output) for output in outputs]
        if any(node.ragged_axis for node in results):
            action = "takes the tokens of a ragged static input for rows"
            raise Refusal(action, "Reduce along dim=1")
        gradient_nodes = {node: self._gradient_node(node, g) for node, g in gradients.items()}

        roots = build.substitute([*results, *gradient_nodes.values()], self.noise)
        used = {*ancestors(roots), *gradients}
        weights = [captured for captured in recorder.captured.values() if captured.node in used]
        inputs |= {captured.node: captured.stand_in for captured in weights}
        trace = Trace(
            arguments=arguments,
            weights=[captured.node for captured in weights],
            derived={node: what for node, what in self.derived.items() if node in used},
            noise=self.noise,
            ys=results[: len(ys)],
            next_states=results[len(ys) :],
            cotangents=cotangents,
            gradients=gradient_nodes,
            hides_errors=recorder.hides_errors,
        )
        return Recording(
            trace=trace,
            captured=[captured.original for captured in weights],
            touched=[captured.original for captured in recorder.captured.values()],
            inputs=inputs,
            outputs=outputs,
            gradients=gradients,
            lines=recorder.lines,
            owners={axis: positions.owners for axis, positions in self.positions.items()},
            ragged_axes=self.ragged_axes,
            nbytes=recorder.storages.nbytes,
        )

    def _arguments(self) -> Arguments[Node]:
        tensors, names, ragged_axes, _ = self.sample
        statics = zip(tensors.statics, names.statics, ragged_axes, strict=True)
        return Arguments(
            [self._argument(*x, Rate.TOKEN) for x in zip(tensors.xs, names.xs, strict=True)],
            [self._argument(*s, Rate.STEP) for s in zip(tensors.states, names.states, strict=True)],
            [self._argument(t, name, Rate.SEQUENCE, axis) for t, name, axis in statics],
        )

    def _call(self, step: FlatStep, arguments: Arguments[Node]) -> tuple[Tensors, Tensors]:
        xs, states, statics = ([self.inputs[node] for node in part] for part in arguments)
        positions = [self.positions.get(axis) for axis in self.sample.ragged_axes]
        recorder, randomness = self.recorder, _python_randomness()
        recording = recorder.recording(sys._getframe(), interceptors(recorder))
        with sdpa_kernel(SDPBackend.MATH), recording:
            # The step may work in place on what it is given, and may return one tensor twice.
            ys, next_states = step(Arguments(_clones(xs), _clones(states), statics), positions)
            results = _clones(ys), _clones(next_states)
        if _python_randomness() != randomness:
            action = "draws random numbers from Python or NumPy"
            raise Refusal(action, "Use torch's random functions")
        return results

    def _cotangent(self, output: Tensor, at: int, is_state: bool) -> Node | None:
        # An empty sequence hands its last state's gradient to its first, whatever the step does.
        if not (output.requires_grad or (is_state and output.is_floating_point())):
            return None
        value = self._random(output.shape, output.dtype) - 0.5
        return self._declare(value, f"gradient {at}", Rate.STEP if is_state else Rate.TOKEN)

    def _differentiate(self, outputs: Tensors, cotangents: list[Node | None]) -> dict[Node, Tensor]:
        recorder = self.recorder
        self.inputs |= {captured.node: captured.stand_in for captured in recorder.captured.values()}
        sources = {node: leaf for node, leaf in self.inputs.items() if leaf.requires_grad}
        pairs = [(out, self.inputs[c]) for out, c in zip(outputs, cotangents, strict=True) if c]
        recorder.in_backward = True
        with recorder.recording(sys._getframe(), interceptors(recorder)):
            found = differentiate(pairs, list(sources.values()))
        return {node: g for node, g in zip(sources, found, strict=True) if g is not None}

    def _gradient_node(self, source: Node, gradient: Tensor) -> Node:
        node = self.recorder.storages.read(gradient)
        return build.spread(node, source.ragged_axis) if source.ragged_axis else pooled(node)


def _clones(tensors: Tensors) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _python_randomness() -> object:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
