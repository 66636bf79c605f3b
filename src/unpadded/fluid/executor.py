"""Running programs."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded.errors import FallbackWarning
from unpadded.fluid.compiler import CompiledProgram, plain_program
from unpadded.fluid.errors import refuse, unsupported_names
from unpadded.fluid.explaining import collecting_reports
from unpadded.fluid.fetching import to_numpy
from unpadded.fluid.framework import Program
from unpadded.fluid.lod_tensor import LoDTensor, from_numpy
from unpadded.fluid.operators import run_operators
from unpadded.fluid.places import CPUPlace, Place, device_of
from unpadded.fluid.plan import ExecutionPlan, make_plan
from unpadded.fluid.scope import Scope, global_scope, scope_guard
from unpadded.fluid.values import TensorArray, Value, describe, rows_of, with_rows
from unpadded.fluid.variable import Variable, name_of_variable
from unpadded.ragged import Ragged

__all__ = ["Executor", "global_scope", "scope_guard"]

Feed = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # or one for each of Paddle's places


class Executor:
    """Runs programs on one device.

        exe = fluid.Executor(fluid.CPUPlace())
        exe.run(fluid.default_startup_program())
        (cost,) = exe.run(feed={"words": words}, fetch_list=[loss])

    It computes only what the fetches and the optimizer need.
    """

    def __init__(self, place: Place | None = None) -> None:
        self.place = place or CPUPlace()
        self._device = device_of(self.place)
        self._runs: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()

    def run(
        self,
        program: Program | CompiledProgram | None = None,
        feed: Feed | None = None,
        fetch_list: Sequence[Variable | str] | Variable | str | None = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """Computes the fetches, and updates the persistable variables in the scope.

        A feed is an array, a `LoDTensor`, a tensor or a `Ragged`, and is not copied. The results
        are arrays, or without `return_numpy`, `LoDTensor`s.
        """
        refuse("Executor.run", use_prune=use_prune, return_merged=not return_merged)
        program, scope = plain_program(program), scope or global_scope()
        wanted = [fetch_list] if isinstance(fetch_list, (Variable, str)) else fetch_list or ()
        fetched = tuple(map(name_of_variable, wanted))
        values = self._read_feed(program, feed or {})
        for loader in program.readers:
            if not any(variable.name in values for variable in loader.feed_list):
                values |= self._read_feed(program, loader.next_feed())
        key = (tuple(values), fetched)
        if key not in program.plans:
            program.plans[key] = make_plan(program, program.global_block().ops, *key)
        plan: ExecutionPlan = program.plans[key]

        self._read_scope(plan, scope, values)
        given = list(values.values())
        seeded = self._seeded(program, not given) if program.random_seed else nullcontext()
        with seeded, torch.set_grad_enabled(plan.is_differentiated):
            run_operators(plan.operators, values, self._device)
        for name in plan.writes:
            value = values[name]
            if name not in plan.reads:
                value = _unshared(value, given)
            given.append(value)
            (scope.find_var(name) or scope.var(name)).tensor.hold(value.detach())
        results = map(program.global_block().var, fetched)
        return [_fetched(v, values[v.name], given, return_numpy) for v in results]

    def explain(
        self, program: Program | None = None, feed: Feed | None = None, scope: Scope | None = None
    ) -> dict[str, Any]:
        """`unpadded.explain` of each recurrent layer, by the layer's name. Nothing is trained.

        `exe.explain(feed=batch)["dynamic_rnn_0"].backend` is where the first block runs.
        """
        program = plain_program(program)
        values = self._read_feed(program, feed or {})
        operators = [op for op in program.global_block().ops if op.role != "optimize"]
        wanted = [
            name
            for op in operators
            if "label" in op.attrs or op.role == "backward"
            for name in op.outputs
        ]
        plan = make_plan(program, operators, values, wanted, with_updates=False)
        self._read_scope(plan, scope or global_scope(), values)
        with (
            collecting_reports() as reports,
            warnings.catch_warnings(),
            torch.set_grad_enabled(plan.is_differentiated),
        ):
            warnings.simplefilter("ignore", FallbackWarning)
            run_operators(
                [op for op in plan.operators if op.role == "forward"], values, self._device
            )
        return reports

    def close(self) -> None:
        """Paddle's way to let go of parameter servers. There are none to let go of here."""

    def _read_feed(self, program: Program, feed: Feed) -> dict[str, Value]:
        if isinstance(feed, (list, tuple)) and all(isinstance(part, Mapping) for part in feed):
            return _joined([self._read_feed(program, part) for part in feed])
        if not isinstance(feed, Mapping):
            raise TypeError(f"feed must be a dict of names to values, not {type(feed).__name__}.")
        block, values = program.global_block(), {}
        for key, given in feed.items():
            name = name_of_variable(key)
            if block.has_var(name):
                values[name] = self._placed(_checked_feed(block.var(name), _as_value(given)))
            else:
                warnings.warn(f"{name} is fed, but the program has no such variable.", stacklevel=3)
        return values

    def _read_scope(self, plan: ExecutionPlan, scope: Scope, values: dict[str, Value]) -> None:
        for name in plan.reads:
            tensor = scope.tensor(name)
            if tensor.value.device != self._device:
                tensor.hold(tensor.value.to(self._device))
            values[name] = tensor.value

    def _placed(self, value: Value) -> Value:
        return value if value.device == self._device else value.to(self._device)

    @contextmanager
    def _seeded(self, program: Program, is_startup: bool) -> Iterator[None]:
        """Follows `random_seed`. A startup program repeats itself, but dropout must not."""
        run = self._runs[program] = self._runs.get(program, 0) + (not is_startup)
        seed = hash((program.random_seed, run))
        devices = [] if self._device.type == "cpu" else [self._device.index]
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(seed)
            for index in devices:
                torch.cuda.default_generators[index].manual_seed(seed)
            yield


def _checked_feed(variable: Variable, value: Value) -> Value:
    rows = rows_of(value)
    if variable.checks_feed and rows.shape[len(variable.shape) :] == (1,):
        rows = rows.squeeze(-1)  # the axis that create_lod_tensor adds to a list of ids
        value = with_rows(value, rows)
    if variable.checks_feed and not (
        rows.dtype == variable.dtype and variable.spec.admits(rows.shape)
    ):
        raise ValueError(
            f"{variable.name} is declared as {variable.spec}, but is fed {describe(value)}. "
            "Convert the data, or change the declaration."
        )
    return value


def _joined(feeds: Sequence[dict[str, Any]]) -> dict[str, Value]:
    if len(feeds) == 1:
        return feeds[0]
    try:
        return {name: torch.cat([feed[name] for feed in feeds]) for name in feeds[0]}
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"The feeds of {len(feeds)} places run as one batch, but cannot be joined: {error}"
        ) from None


def _as_value(given: Any) -> Value:
    if isinstance(given, LoDTensor):
        return given.value
    if isinstance(given, (Tensor, Ragged)):
        return given.detach() if given.requires_grad else given
    return from_numpy(np.atleast_1d(given))


def _unshared(value: Value, others: Sequence[Value]) -> Value:
    """`value`, copied only if a later change to one of the `others` would show in it."""
    rows = rows_of(value).detach()
    address = rows.untyped_storage().data_ptr()
    is_shared = any(rows_of(other).untyped_storage().data_ptr() == address for other in others)
    if is_shared or not rows.is_contiguous():
        rows = rows.clone(memory_format=torch.contiguous_format)
    return with_rows(value, rows)


def _fetched(
    variable: Variable, value: Value | TensorArray, held: Sequence[Value], as_array: bool
) -> Any:
    if isinstance(value, TensorArray):
        return [_fetched(variable, item, held, as_array) for item in value.tolist()]
    if variable.is_untyped_if_empty and not rows_of(value).numel():
        value = with_rows(value, rows_of(value).flatten().double())
    value = _unshared(value, held)
    return to_numpy(variable.name, value) if as_array else LoDTensor(value)


__getattr__ = unsupported_names(__name__)
