"""`check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import differentiate
from unpadded._tree import flatten
from unpadded.compiler.record import intercepting, is_inexact
from unpadded.ragged import Ragged
from unpadded.recurrence.scan import scan
from unpadded.steps.compiled import CompiledStep
from unpadded.steps.flat_step import Step
from unpadded.steps.frozen import FrozenStep
from unpadded.steps.reach import PrivateCopy, spell, walk

# Relative to the largest value of each tensor.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
FROZEN_TOLERANCES = {"float32": 0.0, "bfloat16": 2e-2, "int8": 5e-2}
_SMALLEST_SCALE = 1e-3


def check(
    step: Step,
    xs: Any,
    init: Any,
    *,
    static: Any = None,
    backend: str = "auto",
    tolerance: float | None = None,
    against: Step | None = None,
    **options: Any,
) -> None:
    """Raises `AssertionError` if `backend` and the float64 reference disagree on this call.

        up.check(cell, xs, init, backend="native")
        up.check(frozen, xs, init, against=cell)

    It compares `ys`, `final`, and the gradients of all inputs and captured tensors that need one.
    The reference is `backend="eager"`, with every floating-point tensor in float64. The arguments
    are those of `scan`, and neither they nor any `.grad` is changed.

    Args:
        tolerance: The largest error allowed, relative to each tensor's largest value. By default
            1e-4 for float32 and 1e-9 for float64. A chaotic recurrence needs more. For a step that
            is frozen in bfloat16 it is 2e-2, and in int8 5e-2. With 0, the message gives the error.
        against: The step that gives the reference, if not `step` itself. A frozen step needs the
            one that it was made from. Gradients are then left out.
    """
    if isinstance(reference := step if against is None else against, FrozenStep):
        raise TypeError(
            "A frozen step has no Python to run in float64. Pass the step that it was made from, "
            "as in check(frozen, xs, init, against=step)."
        )
    leaves, tree = flatten({"xs": xs, "init": init, "static": static})
    given = [_tokens(leaf).detach() for leaf in leaves]
    given = [t.requires_grad_(against is None and is_inexact(t)) for t in given]
    names = [
        name for key, part in tree.build(leaves).items() for name in flatten(part)[1].names(key)
    ]
    reach = walk(reference.__wrapped__ if isinstance(reference, CompiledStep) else reference)
    # A copy, so that the reference starts from the same values, and stores nothing in float64.
    untouched = PrivateCopy(*reach.objects(), shares_tensors=True).step
    captured = [
        pair for pair in zip(*reach.objects(), strict=True) if issubclass(type(pair[0]), Tensor)
    ]
    weights = [tensor for tensor, _ in captured]
    sources = dict(zip(names, given, strict=True)) | {spell(route): t for t, route in captured}
    sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}

    def widened(tensor: Tensor) -> Tensor:
        is_new = tensor.is_leaf and not any(tensor is source for source in sources.values())
        if is_new and tensor.requires_grad:  # in an object that the walk cannot see into
            sources[f"weight {len(sources)}, of shape {list(tensor.shape)},"] = tensor
        return _widened(tensor)

    def run(step: Step, tensors: Sequence[Tensor], backend: str) -> dict[str, Tensor]:
        call = tree.build([*map(_with_tokens, leaves, tensors)])
        results = scan(
            step, call["xs"], call["init"], static=call["static"], backend=backend, **options
        )
        parts = [
            (*flatten(part), name) for part, name in zip(results, ("ys", "final"), strict=True)
        ]
        return {
            n: _tokens(t)
            for found, of, root in parts
            for n, t in zip(of.names(root), found, strict=True)
        }

    with torch.set_grad_enabled(against is None):
        randomness = torch.get_rng_state()
        actual = run(step, given, backend)
        if not torch.equal(randomness, torch.get_rng_state()):
            raise ValueError("The step is random, so no two runs agree. Call eval() on it first.")
        wide = [_widened(tensor) for tensor in given]
        with intercepting(widened, _call_in_float64):
            expected = run(untouched, wide, "eager")
    if actual.keys() != expected.keys():
        raise AssertionError(f"The step gives {[*actual]}, but the reference {[*expected]}.")
    for results in (actual, expected) if against is None else ():
        results |= _gradients(results, sources)
    precisions = [
        TOLERANCES.get(t.dtype.to_real(), 0) for t in (*actual.values(), *given, *weights)
    ]
    if isinstance(step, FrozenStep):
        precisions.append(FROZEN_TOLERANCES[step.precision])
    elif isinstance(step, CompiledStep):
        precisions.append(FROZEN_TOLERANCES[step.binding.executable.program.precision])
    allowed = max(precisions, default=0) if tolerance is None else tolerance
    for name, wanted in expected.items():
        _compare(name, _numbers(actual[name]), _numbers(wanted), allowed)


def _tokens(leaf: Tensor | Ragged) -> Tensor:
    return leaf.flat_values if isinstance(leaf, Ragged) else leaf


def _with_tokens(leaf: Tensor | Ragged, tokens: Tensor) -> Tensor | Ragged:
    return leaf.with_flat_values(tokens) if isinstance(leaf, Ragged) else tokens


def _widened(tensor: Tensor) -> Tensor:
    return (
        tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        if is_inexact(tensor)
        else tensor
    )


def _numbers(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _call_in_float64(function: Any, args: Any, kwargs: Any) -> Any:
    return (Tensor.double if function is Tensor.float else function)(*args, **kwargs)


def _gradients(outputs: dict[str, Tensor], sources: dict[str, Tensor]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    kinds = [(t, torch.complex64 if t.is_complex() else None) for t in outputs.values()]
    pairs = [(t, torch.randn(t.shape, dtype=kind, generator=generator).to(t)) for t, kind in kinds]
    found = zip(sources.items(), differentiate(pairs, list(sources.values())), strict=True)
    return {
        f"the gradient of {name}": torch.zeros_like(source) if gradient is None else gradient
        for (name, source), gradient in found
    }


def _compare(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(
            f"{name} has shape {list(actual.shape)}, but should have {list(expected.shape)}."
        )
    sizes = expected.abs().nan_to_num(0, 0, 0)
    scale = max(float(sizes.max()) if sizes.numel() else 0, _SMALLEST_SCALE)
    is_wrong = ~torch.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    if is_wrong.any():
        errors = (actual - expected).abs().nan_to_num(torch.inf).masked_fill(~is_wrong, 0)
        at = [int(i) for i in torch.unravel_index(errors.argmax(), errors.shape)]
        raise AssertionError(
            f"{name} differs from the float64 reference in {int(is_wrong.sum())} of "
            f"{is_wrong.numel()} elements. At {at} it is {actual[tuple(at)]:.9g}, but should be "
            f"{expected[tuple(at)]:.9g}, to within {tolerance * scale:.3g}."
        )
