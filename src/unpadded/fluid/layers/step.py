"""Running a recurrent block as the step of one `scan`."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded.fluid.explaining import run_scan
from unpadded.fluid.layers.inputs import full
from unpadded.fluid.operators import Operator, run_operators
from unpadded.fluid.values import Value, describe, levels_of, nest, rows_of, sequences, with_rows
from unpadded.fluid.variable import Spec
from unpadded.ragged import Ragged


class Signature(NamedTuple):
    """The names by which a block knows what goes into a step and what comes out."""

    tokens: tuple[str, ...]
    memories: tuple[str, ...]
    statics: tuple[str, ...]
    captured: tuple[str, ...]  # variables from outside the block, such as its weights
    updates: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.tokens + self.memories + self.statics

    def split(self, values: Sequence[Any]) -> list[list[Any]]:
        """An operator's inputs, as the step inputs, inits, static inputs and captured values."""
        remaining = iter(values)
        return [list(islice(remaining, len(names))) for names in self[:4]]


class Start(NamedTuple):
    """How a memory of a `DynamicRNN` begins."""

    spec: Spec
    value: float  # when there is no init
    need_reorder: bool


class Step:
    """A block's operators and the values that they capture: `scan` looks at nothing else."""

    def __init__(
        self, body: Sequence[Operator], signature: Signature, captured: Sequence[Value]
    ) -> None:
        self.body, self.signature, self.captured = body, signature, captured

    def __call__(
        self, tokens: Sequence[Value], state: Sequence[Value], static: Sequence[Value] = ()
    ) -> tuple[list[Value], list[Value]]:
        ys, updates = self.run(tokens, state, static)
        rows = len(tokens[0])
        for name, y in zip(self.signature.outputs, ys, strict=True):
            if len(y) != rows:
                raise ValueError(
                    f"The output {name} is {describe(y)} in a step of {rows} sequences, but must "
                    "have a row or a sequence for each. Bring outer tensors in with static_input."
                )
        return ys, updates

    def run(
        self, tokens: Sequence[Value], state: Sequence[Value], static: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        signature = self.signature
        names = signature.arguments + signature.captured
        values = dict(zip(names, (*tokens, *state, *static, *self.captured), strict=True))
        run_operators(self.body, values, tokens[0].device)
        changes = zip(signature.updates, state, strict=True)
        updates = [_conformed(name, values[name], old) for name, old in changes]
        return [values[name] for name in signature.outputs], updates


def named_step(title: str) -> type[Step]:
    """`scan` names a step, and counts its recompilations, by its class."""
    return type(title, (Step,), {})


def _conformed(name: str, new: Value, old: Value) -> Value:
    """A memory has a LoD if its init had one, whether or not the layers passed it on."""
    if isinstance(new, Ragged) and isinstance(old, Ragged):
        return new
    if rows_of(new).shape != rows_of(old).shape:
        raise ValueError(
            f"{name} is {describe(new)}, but updates a memory of {describe(old)}. A memory must "
            "keep its shape."
        )
    return with_rows(old, rows_of(new))


def run_dynamic(
    *values: Value | None,
    body: Sequence[Operator],
    signature: Signature,
    levels: Sequence[int],
    starts: Sequence[Start],
    per_row: Sequence[bool],
    depths: Sequence[int],
    label: str,
    step_type: type[Step],
    backend: str,
) -> list[Value]:
    inputs, inits, statics, captured = signature.split(values)
    xs = [_at_level(x, level) for x, level in zip(inputs, levels, strict=True)]
    for at, x in enumerate(xs[1:], 1):
        if not x.offsets.equal(xs[0].offsets):
            raise ValueError(
                f"Step inputs 0 and {at} have different lengths at the level that is stepped "
                "through. Only deeper levels may differ."
            )
    state = [
        _first_state(xs[0], *pair, step_type.__name__) for pair in zip(inits, starts, strict=True)
    ]
    for at, static in enumerate(statics):
        _check_count(f"Static input {at}", static, xs[0])
        # Sequences of one token that are used as plain rows can be compiled as plain rows.
        if per_row[at] and isinstance(static, Ragged) and (static.lengths == 1).all():
            statics[at] = static.values
    if not signature.outputs:
        return []
    step = step_type(body, signature, captured)
    ys = run_scan(label, step, xs, state, static=statics or None, level=0, backend=backend)
    outer = [level.offsets for level in levels_of(inputs[0])[: levels[0]]]
    return [nest(_deepened(y, depth), outer) for y, depth in zip(ys, depths, strict=True)]


def _at_level(value: Value, level: int) -> Ragged:
    levels = levels_of(sequences(value, "A step input"))
    if level >= len(levels):
        raise ValueError(f"A step input has {len(levels)} LoD levels, and so no level {level}.")
    return levels[level]


def _first_state(xs: Ragged, init: Value | None, start: Start, title: str) -> Value:
    if init is None:
        return full((len(xs), *start.spec.shape[1:]), start.value, start.spec.dtype, xs.device)
    _check_count("A memory's init", init, xs)
    if start.need_reorder:
        return init
    lengths = xs.lengths.numpy()
    if (lengths[1:] <= lengths[:-1]).all():
        return init
    if isinstance(init, Ragged) or (init != init[:1]).any():
        warnings.warn(
            f"{title} has a memory with need_reorder=False, so row i of its init goes to the i-th "
            "longest sequence. Pass need_reorder=True if row i belongs to sequence i.",
            stacklevel=1,
        )
    ranks = np.argsort(np.argsort(-lengths, kind="stable"))
    ranked: Value = init[torch.from_numpy(ranks)]
    return ranked


def _check_count(what: str, value: Value, xs: Ragged) -> None:
    if len(value) != len(xs):
        kind = "sequences" if isinstance(value, Ragged) else "rows"
        raise ValueError(
            f"{what} has {len(value)} {kind}, but the step input has {len(xs)} sequences. "
            "It must have one for each."
        )


def _deepened(ys: Ragged, depth: int) -> Ragged:
    """Gives back the level of one-token sequences that an output lost by running as plain rows."""
    if ys.depth > depth:
        return ys
    return Ragged(nest(ys.values, [np.arange(len(ys.values) + 1)]), ys.offsets)


def run_static(
    *values: Value,
    body: Sequence[Operator],
    signature: Signature,
    has_batch_axis: bool,
    batched: Collection[str],
    label: str,
    step_type: type[Step],
    backend: str,
) -> list[Tensor]:
    inputs, inits, _, captured = signature.split(values)
    xs, state = [rows_of(x) for x in inputs], [rows_of(init) for init in inits]
    if len({len(x) for x in xs}) > 1:
        raise ValueError("The step inputs must have the same number of steps, their first axis.")
    if not has_batch_axis:
        whole = _WholeStep(body, signature, captured)
        ys = run_scan(
            label, whole, [x[None] for x in xs], [s[None] for s in state], backend="eager"
        )
        return [y[0] for y in ys]

    # Every step has all the rows in their order, so an outer tensor with a row for each sequence
    # means the same as a static input, which can be compiled.
    outer = dict(zip(signature.captured, captured, strict=True))
    statics = {name: outer.pop(name) for name in batched if len(outer[name]) == xs[0].shape[1]}
    signature = signature._replace(statics=tuple(statics), captured=tuple(outer))
    step, static = step_type(body, signature, [*outer.values()]), [*statics.values()] or None
    xs = [x.transpose(0, 1) for x in xs]
    return [
        y.transpose(0, 1) for y in run_scan(label, step, xs, state, static=static, backend=backend)
    ]


class _WholeStep(Step):
    """For a block whose values share no batch axis: all that a step sees counts as one row."""

    def __call__(
        self, tokens: Sequence[Value], state: Sequence[Value], static: Sequence[Value] = ()
    ) -> tuple[list[Value], list[Value]]:
        ys, updates = self.run([x[0] for x in tokens], [memory[0] for memory in state], static)
        return [rows_of(y)[None] for y in ys], [rows_of(new)[None] for new in updates]
