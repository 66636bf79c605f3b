"""What `generate` and `beam_search` share: a step that is fed its own tokens, and their checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded._arguments import checked_integer
from unpadded._cached import cached
from unpadded._torch import is_autocasting
from unpadded._tree import flatten
from unpadded.compiler.record import Arguments
from unpadded.ragged import Ragged
from unpadded.steps.compiled import CompiledStep, compiled_step_for
from unpadded.steps.executable import resolve_backend
from unpadded.steps.flat_step import FlatStep, Step, check_pair, single_tokens


class Decoder:
    """A step with its next arguments, which have a row for each hypothesis that is running.

    The native loop runs it a token at a time. Any other step is called itself, and is then free to
    change the shape of its state, as a growing cache of keys does.
    """

    def __init__(self, step: Step, first: Tensor, init: Any, static: Any, eos: int | None) -> None:
        _check_first(first)
        (states, state_tree), (self._statics, static_tree) = flatten(init), flatten(static)
        self._step = FlatStep(step, (flatten(first)[1], state_tree, static_tree))
        self._eos = None if eos is None else checked_integer(eos, "eos", least=0)
        names = self._step.names(("first", "init", "static"))
        _check_rows([*states, *self._statics], names.leaves[1:], len(first), "first")
        self._given_statics = self._statics
        self._vocabulary: int | None = None
        # Copies, so that the step may work in place on what it is given.
        self.feed(first)
        self._states: Sequence[Any] = [state.clone() for state in states]

    @cached
    def _compiled(self) -> CompiledStep | None:
        leaves = Arguments([self._tokens], self._states, self._statics)
        is_native = resolve_backend("auto") == "auto" and all(leaf.is_cpu for leaf in leaves.leaves)
        is_native &= not (is_autocasting(self._tokens.device) or torch.compiler.is_compiling())
        backend = "auto" if is_native else "eager"
        compiled = compiled_step_for(self._step, single_tokens(self._tokens), leaves, backend)
        return compiled if isinstance(compiled, CompiledStep) and not compiled.refusal else None

    def predict(self) -> Tensor:
        """Runs one step, keeps its state, and returns `[rows, vocabulary]` log-probabilities."""
        step, leaves = self._step, Arguments([self._tokens], self._states, self._statics)
        if self._compiled:
            result = step.build(*self._compiled.run(single_tokens(self._tokens), leaves))
        else:
            result = step.call_unchecked(*leaves)
        check_pair(result, "log-probabilities")
        log_probs: Tensor = result[0]
        self._check_log_probs(log_probs)
        self._states = step.trees[1].leaves_of(result[1], "state")
        _check_rows(self._states, step.names().states, len(self._tokens), "the step's input")
        # Sums over many steps, and sampling, need more digits than half precision has.
        return log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))

    def is_eos(self, tokens: Tensor) -> Tensor:
        return tokens == (-1 if self._eos is None else self._eos)

    def feed(self, tokens: Tensor) -> None:
        self._tokens = tokens.to(torch.int64, copy=True)

    def select_states(self, rows: Tensor) -> None:
        """Goes on from these rows of the last step."""
        self._states = [state[rows.to(state.device)] for state in self._states]

    def select_statics(self, sequences: Tensor) -> None:
        """Says which of the caller's sequences each row belongs to. This copies `static`."""
        self._statics = [static[sequences.to(static.device)] for static in self._given_statics]

    def _check_log_probs(self, y: Any) -> None:
        rows = len(self._tokens)
        is_matrix = isinstance(y, Tensor) and y.is_floating_point() and y.dim() == 2
        if not is_matrix or len(y) != rows or y.numel() == 0:
            raise ValueError(
                f"The step's output for {rows} tokens is {_describe(y)}. It must be "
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
        if not (worst := y.detach().max().item()) < math.inf:
            raise ValueError(
                f"The step returned {worst} as a log-probability. Each must be finite, or -inf "
                "for a token that cannot come next."
            )


def _check_first(first: Any) -> None:
    is_integer = isinstance(first, Tensor) and not (
        first.is_floating_point() or first.is_complex() or first.dtype is torch.bool
    )
    if not is_integer or first.dim() != 1:
        raise (ValueError if is_integer else TypeError)(
            f"first is {_describe(first)}, but must be an integer tensor with one start token "
            "for each sequence, such as torch.full((batch,), start)."
        )


def _check_rows(leaves: Sequence[Any], names: Sequence[str], rows: int, source: str) -> None:
    for name, leaf in zip(names, leaves, strict=True):
        if not isinstance(leaf, (Tensor, Ragged)):
            raise TypeError(f"{name} must be a tensor or a Ragged, not {type(leaf).__name__}.")
        if leaf.shape[:1] != (rows,):
            actual = f"has {len(leaf)} rows" if leaf.dim() else "has no axes"
            raise ValueError(f"{name} {actual}, but {source} has {rows}. It needs a row for each.")


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"of type {type(value).__name__}"
