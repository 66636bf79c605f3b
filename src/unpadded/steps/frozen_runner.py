"""A frozen program's kernels, and running them on a batch."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded import _torch
from unpadded._cached import cached
from unpadded.backends.batch import Batch, Runner
from unpadded.backends.torch_ops import TorchLoop
from unpadded.compiler.ir import Rate
from unpadded.compiler.record import Arguments, is_intercepting
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.inference import single_step, tabulated
from unpadded.export import FrozenProgram, LeafType
from unpadded.export.document import bytes_of
from unpadded.export.graph_program import GraphProgram
from unpadded.ragged import checked_offsets
from unpadded.steps.autograd import derive
from unpadded.steps.boundary import Boundary, Crossing
from unpadded.steps.compiling import compiling
from unpadded.steps.eager import Results
from unpadded.steps.executable import cpu_backend, resolve_backend
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.signature import tokens_of


class FrozenRunner:
    def __init__(self, program: FrozenProgram) -> None:
        self.program, self.interface = program, program.interface
        self.ragged_axes, self._packed = program.ragged_axes, program.weight_values
        arguments = self.interface.arguments
        results = [*arguments.states, *self.interface.ys]
        self.boundary = Boundary([*map(_crossing, arguments.leaves)], [*map(_crossing, results)])
        self.result_types = [leaf.carrier for leaf in results]
        self.result_types += [LeafType(torch.bool, ())] * program.has_error_flag
        self.loop = self.packed(program.loop)

    def packed(self, loop: Loop, is_single_step: bool = False) -> Any:
        with compiling():
            return cpu_backend().PackedLoop(loop, self._packed, is_single_step)

    @cached
    def frame_loop(self) -> Any:
        """With one token a sequence, nothing is gained by working on a static ahead of the loop."""
        if not self.program.has_plain_frames:
            return self.loop
        loop = self.program.loop
        given = [node for node in loop.inputs if node.rate is Rate.SEQUENCE]
        return self.packed(single_step(loop, given), True)

    @cached
    def search(self) -> tuple[Any, list[Tensor]]:
        """With the weights that it reads."""
        loop = self.program.loop
        with compiling():
            step = self.packed(single_step(tabulated(loop)), True)
            return cpu_backend().NativeSearch(step, len(loop.states)), step.weights

    @cached
    def graph_program(self) -> GraphProgram:
        program, name = self.program, self.interface.name
        digest = hashlib.sha256(b"".join(map(bytes_of, program.weights))).hexdigest()
        features = [leaf.features for leaf in self.result_types[: len(self.boundary.results)]]
        return GraphProgram(
            name, program.loop, features, program.nonempty, digest=digest, checks=program.checks
        )

    @cached
    def in_torch_ops(self) -> Runner:
        with compiling():
            return TorchLoop(self.program.loop)

    def run(
        self, step: FlatStep, batch: Batch, given: Arguments[Any], runner: Any = None
    ) -> Results:
        """The states come back in the order of the call's own tree."""
        batch, inputs = self.inputs(step, batch, given)
        runner, states = runner or self.loop, len(given.states)
        shapes = [
            (batch.sequences if at < states else batch.tokens, *leaf.features)
            for at, leaf in enumerate(self.result_types)
        ]
        if batch.tokens:
            inputs += self.program.weights if isinstance(runner, TorchLoop) else runner.weights
            results = runner(batch, inputs, shapes, ())[0]
        else:
            results = [state.clone() for state in inputs[len(given.xs) :][:states]]
            pairs = list(zip(shapes, self.result_types, strict=True))[states:]
            results += [torch.empty(shape, dtype=t.dtype, device="cpu") for shape, t in pairs]
        if self.program.has_error_flag and results.pop().any():
            raise failed_check(self.interface.name, self.program.checks)
        results = self.boundary.leave(results, batch)
        return results[states:], step.trees[1].reorder(self.interface.trees[1], results[:states])

    def inputs(
        self, step: FlatStep, batch: Batch, given: Arguments[Any]
    ) -> tuple[Batch, list[Tensor]]:
        """The batch with its ragged axes, and the loop's inputs up to its weights."""
        self.check_unwatched()
        leaves = self.interface.matched(step.trees, given)
        step.y_tree = self.interface.y_tree
        if batch.device.type != "cpu":
            raise ValueError(
                f"The arguments are on {batch.device}, but the frozen step {self.interface.name} "
                "runs on the CPU. Move them there."
            )
        if any(self.ragged_axes):
            batch = Batch(batch.offsets, batch.reverse, batch.device, self._offsets(batch, leaves))
        inputs = [*leaves.xs, *leaves.states, *tokens_of(leaves.statics)]
        for tensor in inputs:
            if _torch.overrides_ops(type(tensor)) or tensor.layout is not torch.strided:
                raise TypeError(
                    f"A frozen step takes plain dense tensors, but was given a "
                    f"{type(tensor).__name__} of layout {tensor.layout}."
                )
        inputs = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs]
        return batch, self.boundary.enter(inputs) + [
            derive(what, batch) for what in self.program.derived
        ]

    def _offsets(self, batch: Batch, leaves: Arguments[Any]) -> dict[int, Any]:
        names, found = self.interface.trees[2].names("static"), dict[int, Any]()
        for name, axis, static in zip(names, self.ragged_axes, leaves.statics, strict=True):
            if not axis:
                continue
            offsets = checked_offsets(static)
            if not np.array_equal(found.setdefault(axis, offsets), offsets):
                raise ValueError(
                    f"{name} must have the lengths of {names[self.ragged_axes.index(axis)]}, as it "
                    f"had when {self.interface.name} was compiled. If they may differ, compile it "
                    "with an example whose first sequences do."
                )
            is_empty = (np.diff(offsets) == 0) & (batch.tokens > 0)
            if axis in self.program.nonempty and is_empty.any():
                raise ValueError(
                    f"Sequence {is_empty.argmax()} of {name} is empty, and "
                    f"{self.interface.name} reduces it in a way that needs a token."
                )
        return found

    def check_unwatched(self) -> None:
        if is_intercepting():
            raise Refusal("calls a frozen step", "Freeze the whole step")
        if _torch.is_transforming():
            raise RuntimeError(
                f"The frozen step {self.interface.name} runs no torch op, so torch.func, a tracer "
                "or a mode cannot follow it. Use the step that it was made from."
            )


def _crossing(leaf: LeafType) -> Crossing:
    return Crossing(leaf.dtype, leaf.carrier.dtype, leaf.features)


def frozen_backend(step: FlatStep, backend: str) -> str:
    """For a frozen step, "eager" is a frame at a time. The environment has no say."""
    if backend == "triton":
        raise Refusal("is frozen, and so runs on the CPU").as_error(step.name, backend, "native")
    return "native" if backend == "auto" else resolve_backend(backend)


def failed_check(name: str, lines: Sequence[str]) -> ValueError:
    place = f" at {' or '.join(lines)}" * bool(lines)
    return ValueError(
        f"{name} failed a check{place}: an assertion, the validation of a distribution, or a "
        "matrix that it cannot factorise or invert. Run the step that it was made from on these "
        "arguments for the error itself."
    )
