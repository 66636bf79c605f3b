"""`ModelAverage`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from unpadded.fluid import unique_name
from unpadded.fluid.building import Layer, persistable
from unpadded.fluid.executor import Executor
from unpadded.fluid.framework import default_main_program
from unpadded.fluid.scope import global_scope
from unpadded.fluid.values import Value, rows_of
from unpadded.fluid.variable import Spec

_SUMS, _COUNTS = (
    ("sum_1", "sum_2", "sum_3"),
    ("num_accumulates", "old_num_accumulates", "num_updates"),
)
_STEPS_PER_SUM = 16384  # a longer sum would lose precision


class ModelAverage:
    """Sums the parameters after each step. `apply` puts their recent mean in their place.

    A window closes when it is `min_average_window` long, and has either `max_average_window` steps
    or `average_window_rate` of all so far. The mean is over the open window and the one before.
    """

    def __init__(
        self,
        average_window_rate: float,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
        regularization: object = None,
        name: str | None = None,
    ) -> None:
        self._window = average_window_rate, min_average_window, max_average_window
        self._state: dict[str, list[str]] = {}
        self._trained: dict[str, Value] = {}
        for parameter in default_main_program().all_parameters():
            if parameter.do_model_average:
                stem = f"{name}_{parameter.name}" if name else parameter.name
                specs = dict.fromkeys(_SUMS, parameter.spec)
                specs |= dict.fromkeys(_COUNTS, Spec((1,), torch.int64))
                state = [
                    persistable(unique_name.generate(f"{stem}_{kind}"), spec, 0, "optimize")
                    for kind, spec in specs.items()
                ]
                layer = Layer("average_accumulates", role="optimize")
                layer.emit(self._accumulate, [parameter, *state], lod="drop", into=state)
                self._state[parameter.name] = [variable.name for variable in state]

    def _accumulate(self, parameter: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        rate, shortest, longest = self._window
        recent, earlier, closed, count, closed_count, updates = state
        recent += parameter.detach()
        count += 1
        updates += 1
        if updates % _STEPS_PER_SUM == 0:
            earlier += recent
            recent.zero_()
        if count >= max(shortest, min(longest, int(int(updates) * rate))):
            closed.copy_(recent + earlier)
            closed_count.copy_(count)
            for tensor in (recent, earlier, count):
                tensor.zero_()
        return state

    @contextmanager
    def apply(self, executor: Executor, need_restore: bool = True) -> Iterator[None]:
        scope = global_scope()
        for name, state in self._state.items():
            recent, earlier, closed, count, closed_count, _ = (
                rows_of(scope.tensor(n).value) for n in state
            )
            self._trained[name] = scope.tensor(name).value
            if steps := int(count + closed_count):
                scope.tensor(name).hold((recent + earlier + closed) / steps)
        try:
            yield
        finally:
            if need_restore:
                self.restore(executor)

    def restore(self, executor: Executor) -> None:
        for name, value in self._trained.items():
            global_scope().tensor(name).hold(value)
