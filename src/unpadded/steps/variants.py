"""The programs of one step, which differ in their ops or in the floats that those are given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from unpadded.compiler.record import OpStream, Sample, Scalar
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.steps.executable import Executable, compile_executable
from unpadded.steps.flat_step import FlatStep

# For each scalar of a stream, the constant that was compiled in, or else the position of the
# scalar whose input it shares: its own, or an earlier one's.
Template = list[Scalar | int]


class Variant(NamedTuple):
    ops: tuple[Hashable, ...]
    template: Template
    outcome: Executable | Refusal
    # Where the executable's weights are: among a stream's tensors, and then among its scalars.
    tensors: Sequence[int] = ()
    scalars: Sequence[int] = ()

    def fits(self, stream: OpStream) -> bool:
        expected = (stream.scalars[x] if isinstance(x, int) else x for x in self.template)
        is_refused = isinstance(self.outcome, Refusal)
        return self.ops == stream.ops and (is_refused or tuple(expected) == stream.scalars)


def compile_variant(
    step: FlatStep, sample: Sample, stream: OpStream, others: Sequence[Variant]
) -> Variant:
    """A float that has changed once will change again, so it becomes an input if it can."""
    if previous := next((other for other in others if other.ops == stream.ops), None):
        # Scalars that have had the same values all along are taken to be one.
        firsts: dict[tuple[Scalar | int, Scalar], int] = {}
        pairs = enumerate(zip(previous.template, stream.scalars, strict=True))
        template = [
            old if old == new else firsts.setdefault((old, new), at) for at, (old, new) in pairs
        ]
        with suppress(Refusal):
            return _compile(step, sample, stream, template)
    try:
        return _compile(step, sample, stream, [*stream.scalars])
    except Failure:
        raise
    except Refusal as refusal:
        _check_steady(stream, step.observe(sample).stream)
        return Variant(stream.ops, [*stream.scalars], refusal.without_frames())


def _compile(step: FlatStep, sample: Sample, stream: OpStream, template: Template) -> Variant:
    inputs = {x: stream.scalars[x].as_tensor() for x in template if isinstance(x, int)}
    uses, lifted = Counter[Scalar](), dict[tuple[Scalar, int], Tensor]()
    for scalar, x in zip(stream.scalars, template, strict=True):
        uses[scalar] += 1
        if isinstance(x, int):
            lifted[scalar, uses[scalar]] = inputs[x]
    executable, weights, recorded = compile_executable(step, sample._replace(lifted=lifted))
    _check_steady(stream, recorded)
    tensors = {id(tensor): at for at, tensor in enumerate(stream.tensors)}
    scalars = {id(tensor): at for at, tensor in inputs.items()}
    places = ([part[id(w)] for w in weights if id(w) in part] for part in (tensors, scalars))
    return Variant(stream.ops, template, executable, *places)


def _check_steady(first: OpStream, later: OpStream) -> None:
    """Another thread or the clock may change a step meanwhile, and that proves nothing about it."""
    if not first.is_same_run(later):
        action = "reads a value that changes from one call to the next"
        raise Failure(action, "Read it before the scan, or carry it in the state,")
