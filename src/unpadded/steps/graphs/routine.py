"""Running a graph's program, forward and backward, with none of the step's Python."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch, Outcome, Shapes
from unpadded.backends.torch_ops import TorchLoop
from unpadded.compiler.ir import Rate
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Backward, Loop
from unpadded.errors import FallbackWarning
from unpadded.export.graph_program import GraphProgram
from unpadded.steps.compiling import compiling
from unpadded.steps.executable import BACKENDS, cpu_backend
from unpadded.steps.frozen_runner import failed_check
from unpadded.steps.graphs.occupied import Tensors, on_occupied_sequences


class Routine:
    """One that `saves` hands its backward pass a tensor of bytes. Any other runs forward again.

    Its own `weights` follow the inputs that it is given.
    """

    def __init__(
        self,
        program: GraphProgram,
        backend: str = "auto",
        saves: bool = False,
        weights: Tensors = (),
    ) -> None:
        self.program, self._backend, self._weights = program, backend, weights
        loop = program.forward
        self._saves = saves and bool(loop.saved)
        self._forward = loop if self._saves else replace(loop, saved=[])
        self._has_statics = any(node.rate is Rate.SEQUENCE for node in loop.inputs)
        self._runners: dict[tuple[Loop, bool], Any] = {}
        self._backwards: dict[tuple[bool, ...], Backward] = {}

    def saved_bytes(self, tokens: int, sequences: int) -> Any:
        if not self._saves:
            return 0
        return self._runner(self._forward, True, ()).saved_bytes(tokens, sequences)

    def shapes(self, sequences: int, tokens: int) -> list[tuple[int, ...]]:
        states = len(self.program.forward.states)
        pairs = enumerate(self.program.features)
        return [(sequences if at < states else tokens, *features) for at, features in pairs]

    def backward_for(self, given: Sequence[int], in_chunks: bool) -> Backward:
        assert self.program.backward
        states = len(self.program.forward.states) * in_chunks  # whose gradients pass between them
        key = (*[True] * states, *map(bool, given[states:]), *[False] * self.program.has_error_flag)
        if key not in self._backwards:
            with compiling():
                self._backwards[key] = self.program.backward(key)
        return self._backwards[key]

    def forward(self, batch: Batch, inputs: Tensors) -> tuple[list[Tensor], Tensor]:
        for axis in self.program.nonempty:
            is_empty = (np.diff(batch.ragged_axes[axis]) == 0) & (batch.lengths > 0)
            if is_empty.any():
                raise ValueError(
                    f"Sequence {is_empty.argmax()} of a ragged static is empty, and "
                    f"{self.program.name} reduces it in a way that needs a token."
                )
        results, saved = self._run_forward(self._forward, batch, [*inputs, *self._weights])
        if self.program.has_error_flag and results.pop().any():
            raise failed_check(self.program.name, self.program.checks)
        # Its size must follow from the shapes, which do not tell how many sequences are empty.
        nbytes = self.saved_bytes(batch.tokens, batch.sequences)
        if self._saves and saved and len(saved[0]) == nbytes:
            return results, saved[0]
        whole = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        if self._saves and saved:
            whole[: len(saved[0])] = saved[0]
        return results, whole

    def backward(
        self, backward: Backward, batch: Batch, inputs: Tensors, saved: Tensor, grads: Sequence[Any]
    ) -> list[Tensor]:
        """The gradients of its targets. `grads` has one for each result, or None."""
        kept, loop = [saved] * self._saves, self.program.forward
        if loop.saved and not self._saves:
            kept = self._run_forward(loop, batch, inputs)[1]
        given = [inputs[at] for at in backward.reads]
        for at, node in zip(backward.cotangents, backward.loop.inputs[len(given) :], strict=True):
            if (grad := grads[at]) is None:
                shape = self.shapes(batch.sequences, batch.tokens)[at]
                grad = inputs[0].new_zeros(shape, dtype=node.dtype)
            given.append(grad)
        shapes = [inputs[at].shape for at in backward.targets]
        return self._run(backward.loop, batch, given, shapes, kept)[0]

    def _run_forward(self, loop: Loop, batch: Batch, inputs: Tensors) -> Outcome:
        shapes = self.shapes(batch.sequences, batch.tokens)
        shapes += [(batch.tokens,)] * self.program.has_error_flag
        return self._run(loop, batch, inputs, shapes, ())

    def _run(
        self, loop: Loop, batch: Batch, inputs: Tensors, shapes: Shapes, saved: Tensors
    ) -> Outcome:
        launch = partial(self._launch, loop, saved)
        if batch.tokens and not (self._has_statics and 0 in batch.lengths):
            return launch(batch, inputs, shapes)
        return on_occupied_sequences(launch, loop, batch, inputs, shapes)

    def _launch(
        self, loop: Loop, saved: Tensors, batch: Batch, inputs: Tensors, shapes: Shapes
    ) -> Outcome:
        runner = self._runner(loop, batch.device.type == "cpu", inputs)
        is_native = not isinstance(runner, TorchLoop)
        if is_native and self.program.digest:
            inputs = [t for n, t in zip(loop.inputs, inputs, strict=True) if n.rate > Rate.WEIGHT]
            inputs += runner.weights
        if self._saves:
            saved = [whole[: self.saved_bytes(batch.tokens, batch.sequences)] for whole in saved]
        results, stored = runner(batch, inputs, shapes, saved)
        # An operator's results are contiguous, and share no memory.
        return [(t if is_native else t.clone()).contiguous() for t in results], stored

    def _runner(self, loop: Loop, is_cpu: bool, inputs: Tensors) -> Any:
        if (loop, is_cpu) not in self._runners:
            with compiling():
                self._runners[loop, is_cpu] = self._new_runner(loop, is_cpu, inputs)
        return self._runners[loop, is_cpu]

    def _new_runner(self, loop: Loop, is_cpu: bool, inputs: Tensors) -> Any:
        if self._backend != "auto":
            return BACKENDS[self._backend](loop)
        if not is_cpu:
            return TorchLoop(loop)
        try:
            if not self.program.digest:
                return BACKENDS["native"](loop)
            pairs = zip(loop.inputs, inputs, strict=True)
            weights = {node: t.clone() for node, t in pairs if node.rate is Rate.WEIGHT}
            return cpu_backend().PackedLoop(loop, weights)
        except Refusal as refusal:
            message = f"running {self.program.name} in torch ops. {refusal}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return TorchLoop(loop)
