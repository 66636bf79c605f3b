"""Metrics whose totals are variables of the program. They came before `metrics`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from unpadded.fluid import layers, unique_name
from unpadded.fluid.building import persistable
from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.executor import Executor
from unpadded.fluid.fetching import to_numpy
from unpadded.fluid.layers.scores import precision_recall_f1
from unpadded.fluid.scope import global_scope
from unpadded.fluid.values import rows_of
from unpadded.fluid.variable import Spec, Variable


class Evaluator:
    """`metrics` are the batch's values, and `states` the totals since `reset`."""

    def __init__(self, name: str, metrics: list[Variable], **terms: Variable) -> None:
        stem, self.metrics, self.states = unique_name.generate(name), metrics, []
        for kind, term in terms.items():
            total = persistable(f"{unique_name.generate(stem)}_{kind}", Spec((1,), term.dtype), 0)
            self.states.append(layers.sums([total, term], out=total))

    def reset(self, executor: Executor, reset_program: object = None) -> None:
        for state in self.states:
            zero = torch.zeros(1, dtype=state.dtype, device=executor.place.device)
            global_scope().var(state.name).tensor.hold(zero)

    def _totals(self) -> list[torch.Tensor]:
        return [rows_of(global_scope().tensor(state.name).value) for state in self.states]


class ChunkEvaluator(Evaluator):
    def __init__(
        self,
        input: Variable,
        label: Variable,
        chunk_scheme: str,
        num_chunk_types: int,
        excluded_chunk_types: Sequence[int] | None = None,
    ) -> None:
        found = layers.chunk_eval(input, label, chunk_scheme, num_chunk_types, excluded_chunk_types)
        names = ("num_infer_chunks", "num_label_chunks", "num_correct_chunks")
        super().__init__("chunk_eval", found[:3], **dict(zip(names, found[3:], strict=True)))

    def eval(self, executor: Executor, eval_program: object = None) -> tuple[Any, ...]:
        ratios = precision_recall_f1(*map(int, self._totals()))
        return tuple(to_numpy("", torch.tensor([ratio])) for ratio in ratios)


class EditDistance(Evaluator):
    def __init__(
        self, input: Variable, label: Variable, ignored_tokens: Sequence[int] | None = None
    ) -> None:
        distances, count = layers.edit_distance(input, label, ignored_tokens=ignored_tokens)
        total = layers.reduce_sum(distances)
        errors = layers.reduce_sum(layers.cast(distances > 0, "int64"))
        super().__init__(
            "edit_distance",
            [total, errors],
            total_distance=total,
            seq_num=count,
            instance_error=errors,
        )

    def eval(self, executor: Executor, eval_program: object = None) -> tuple[Any, Any]:
        total, count, errors = self._totals()
        return to_numpy("", total / count), to_numpy("", errors / count)


__getattr__ = unsupported_names(__name__)
