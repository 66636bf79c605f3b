"""A step that is called once for each token, and the checks of what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded._tree import flatten
from unpadded.compiler.record import Arguments
from unpadded.recurrence.decoding.prompt import describe, have_rows, refuse_rows
from unpadded.steps.flat_step import FlatStep, check_pair

_WIDE_ENOUGH = (torch.float32, torch.float64)


class Decoder:
    """A step with its next arguments, which have a row for each hypothesis that is running.

    The step is free to change the shape of its state, as a growing cache of keys does.
    """

    def __init__(self, step: FlatStep, leaves: Arguments[Any], eos: int | None) -> None:
        self._step, self._eos, self._given_statics = step, eos, leaves.statics
        self._static = [step.trees[2].build(leaves.statics)] * (step.trees[2] != flatten(None)[1])
        self._vocabulary: int | None = None
        # Copies, so that the step may work in place on what it is given.
        self.tokens: Tensor = leaves.xs[0].clone()
        self.states: Sequence[Any] = [state.clone() for state in leaves.states]

    def predict(self) -> Tensor:
        """Runs one step, keeps its state, and returns `[rows, vocabulary]` log-probabilities."""
        step, tree, rows = self._step, self._step.trees[1], self.tokens.numel()
        result = step.function(self.tokens, tree.build(self.states), *self._static)
        check_pair(result, "log-probabilities")
        log_probs: Tensor = result[0]
        is_as_before = isinstance(log_probs, Tensor) and log_probs.shape == (rows, self._vocabulary)
        if not (is_as_before and log_probs.dtype in _WIDE_ENOUGH):
            self._check(log_probs, rows)
            # Sums over many steps, and sampling, need more digits than half precision has.
            log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
        self.states, actual = flatten(result[1])
        if actual != tree:
            self.states = tree.leaves_of(result[1], "state")
        if not have_rows(self.states, rows):
            refuse_rows(self.states, step.names().states, rows, "the step's input")
        return log_probs

    def states_of(self, rows: Tensor) -> list[Any]:
        return [state[rows.to(state.device)] for state in self.states]

    def select_statics(self, sequences: Tensor) -> None:
        """Says which of the caller's sequences each row belongs to. This copies `static`."""
        statics = [static[sequences.to(static.device)] for static in self._given_statics]
        self._static = [self._step.trees[2].build(statics) for _ in self._static]

    def _check(self, y: Any, rows: int) -> None:
        is_matrix = isinstance(y, Tensor) and y.is_floating_point() and y.dim() == 2
        if not is_matrix or len(y) != rows or y.numel() == 0:
            raise ValueError(
                f"The step's output for {rows} tokens is {describe(y)}. It must be "
                f"log-probabilities: a floating-point tensor of shape [{rows}, vocabulary]."
            )
        vocabulary = y.shape[1]
        if self._vocabulary not in (None, vocabulary):
            raise ValueError(
                f"The step returned {self._vocabulary} log-probabilities a row at first, and "
                f"{vocabulary} later. The vocabulary must stay the same."
            )
        self._vocabulary = vocabulary
        if self._eos is not None and self._eos >= vocabulary:
            raise ValueError(
                f"eos is {self._eos}, but the step scores only the tokens 0 to {vocabulary - 1}. "
                "Pass one of those, or None to run to max_length."
            )
