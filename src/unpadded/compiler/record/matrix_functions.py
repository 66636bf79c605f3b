"""Inverses, factorisations and the like, whose backward passes have no lowering.

On weights, such a function is one opaque node, and its backward is another. That one is linear in
the gradients that it is given, so it too can run once for a call, on their sum over the tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded._torch import Function, differentiate, is_wrapped, without_transforms
from unpadded.compiler.ir import Rate
from unpadded.compiler.lower import RAISING, SMALL_MATRICES
from unpadded.compiler.record.capture import tensors_in
from unpadded.compiler.record.observer import Observer
from unpadded.compiler.record.opaque import BoundFunction
from unpadded.compiler.refusal import Refusal

_NAMES = (
    "cholesky cholesky_ex cholesky_inverse cholesky_solve det eigh eigvalsh householder_product "
    "inv inv_ex inverse logdet matrix_exp matrix_norm pinv pinverse qr slogdet solve solve_ex "
    "solve_triangular svd svdvals triangular_solve"
)
MATRIX_FUNCTIONS = [
    getattr(owner, name)
    for owner in (torch.linalg, torch, Tensor)
    for name in _NAMES.split()
    if hasattr(owner, name)
]


def record_matrix_function(
    observer: Observer, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with observer.pausing():
        inputs = tensors_in((args, kwargs))
        rate = observer.rate_of(inputs)
    if rate is Rate.CONSTANT or "out" in kwargs:
        return function(*args, **kwargs)
    if rate is Rate.WEIGHT and not any(map(is_wrapped, inputs)):
        with without_transforms():  # torch itself runs this at each call, and so raises
            return _as_one_node(observer, function, args, kwargs)
    result = (RAISING.get(function) or SMALL_MATRICES.get(function, function))(*args, **kwargs)
    if function in RAISING or kwargs.get("check_errors"):
        observer.note_check(result.info != 0)
    return result[0] if function in RAISING else result


def _as_one_node(observer: Observer, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    inputs = tensors_in((args, kwargs))
    with observer.pausing():
        call = BoundFunction.of(function.__name__, function, args, kwargs)
        with torch.no_grad():
            example = call(*inputs)
    results = _Whole.apply(observer, call, *inputs)
    return results[0] if isinstance(example, Tensor) else type(example)(results)


class _Whole(Function):
    @staticmethod
    def forward(
        ctx: Any, observer: Observer, call: BoundFunction, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.observer, ctx.call = observer, call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        with observer.pausing():
            return tuple(_run_and_note(observer, call, inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Refusal(f"takes a second derivative of {ctx.call.name}")
        wanted, given = (
            ctx.needs_input_grad[2:],
            {at: g for at, g in enumerate(grads) if g is not None},
        )
        backward = partial(_gradients, ctx.call, list(given), wanted)
        with ctx.observer.pausing():
            inputs = [*given.values(), *ctx.saved_tensors]
            call = BoundFunction.of(f"{ctx.call.name}_backward", backward, inputs, {})
            gradients = iter(_run_and_note(ctx.observer, call, inputs, len(given)))
        return None, None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def _run_and_note(
    observer: Observer, call: BoundFunction, inputs: Sequence[Tensor], linear_arguments: int = 0
) -> list[Tensor]:
    results = [result.clone() for result in tensors_in(call(*inputs))]
    observer.note_opaque(call, inputs, results, linear_arguments)
    return results


def _gradients(
    call: BoundFunction, given: Sequence[int], wanted: Sequence[bool], *values: Tensor
) -> list[Tensor]:
    """`values` are the gradients of the results at the positions `given`, and then the inputs."""
    grads, inputs = values[: len(given)], values[len(given) :]
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [t.detach().clone().requires_grad_(w) for t, w in zip(inputs, wanted, strict=True)]
        results = tensors_in(call(*leaves))
    sources = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = differentiate(
        [(results[at], g) for at, g in zip(given, grads, strict=True)], sources
    )
    return [
        torch.zeros_like(s) if g is None else g for s, g in zip(sources, gradients, strict=True)
    ]
