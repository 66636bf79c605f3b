"""Shape inference, for every layer alike: run its kernel on two small batches of zeros.

A size that differs between the two results is unknown. Every sample sequence has one token, so
that rows, tokens and sequences agree in number whichever of them a layer pairs up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch

from unpadded.fluid.operators import KERNEL_ERRORS, Operator
from unpadded.fluid.values import Value, levels_of, nest, rows_of
from unpadded.fluid.variable import Spec, Variable

_MOST_ROWS = 4096


class _Sizes(NamedTuple):
    """What stands in for -1."""

    first_axis: int
    other_axes: int


def infer(operator: Operator, inputs: Sequence[Variable | None]) -> list[Spec]:
    declared = [None if v is None else v.spec for v in inputs]
    errors = []
    variants = dict.fromkeys([(*declared,), (*map(_as_ids, inputs),)])
    # Zeros are valid ids, and ones are valid divisors.
    for specs, fill in product(variants, (0, 1)):
        for sizes in _attempts([spec for spec in specs if spec]):
            try:
                # A layer may draw random numbers, and building it must not move the generator.
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    small, large = (
                        operator.compute([spec and _sample(spec, size, fill) for spec in specs])
                        for size in sizes
                    )
            except KERNEL_ERRORS as error:
                errors.append(error)
            else:
                return [_common(a, b) for a, b in zip(small, large, strict=True)]
    raise operator.failure(errors[0], [spec and str(spec) for spec in declared]) from None


def _as_ids(variable: Variable | None) -> Spec | None:
    """`layers.data` checks no feed, so labels that are declared as floats may be fed as int64."""
    if variable is None:
        return None
    is_loose = variable.is_data and not variable.checks_feed
    return variable.spec._replace(dtype=torch.int64) if is_loose else variable.spec


def _attempts(inputs: Sequence[Spec]) -> Iterator[tuple[_Sizes, _Sizes]]:
    """Free sizes first. Failing that, an unknown size may have to equal a known one."""
    yield _Sizes(5, 5), _Sizes(7, 7)
    if any(-1 in spec.shape[1:] for spec in inputs):
        for size in {size for spec in inputs for size in spec.shape if size > 0}:
            yield _Sizes(5, size), _Sizes(7, size)
    for size in {size for spec in inputs for size in spec.shape[:2] if 0 < size <= _MOST_ROWS}:
        yield _Sizes(size, 5), _Sizes(size, 7)
    if any(spec.shape[1:].count(-1) in (1, 2) for spec in inputs):  # an image that windows must fit
        yield _Sizes(1, 64), _Sizes(2, 128)


def _sample(spec: Spec, sizes: _Sizes, fill: int) -> Value:
    shape = [size if size >= 0 else sizes[axis > 0] for axis, size in enumerate(spec.shape)]
    rows = torch.full((), fill, dtype=spec.dtype, device="cpu").expand(shape)
    return nest(rows, [torch.arange(shape[0] + 1) for _ in range(spec.lod_level)])


def _common(small: Value, large: Value) -> Spec:
    pairs = zip(rows_of(small).shape, rows_of(large).shape, strict=True)
    return Spec(tuple(a if a == b else -1 for a, b in pairs), small.dtype, len(levels_of(small)))
