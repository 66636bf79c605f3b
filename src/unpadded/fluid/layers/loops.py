"""Loops and branches. Their blocks overwrite variables from outside, and run eagerly."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.framework import Block, default_main_program
from unpadded.fluid.layers.arithmetic import logical_and, logical_not
from unpadded.fluid.layers.basics import assign, stored
from unpadded.fluid.layers.inputs import create_tensor
from unpadded.fluid.layers.utils import flatten, map_structure
from unpadded.fluid.op_types import defines
from unpadded.fluid.operators import Kernel, Operator, run_operators
from unpadded.fluid.values import Value, describe, rows_of
from unpadded.fluid.variable import Spec, Variable, check_variable


class While:
    """Runs its block for as long as `cond` is true. The block must overwrite `cond`.

    going = layers.less_than(i, limit)
    with layers.While(going).block():
        layers.increment(i)
        layers.less_than(i, limit, cond=going)
    """

    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        self._cond, self._name = _checked_condition(cond), name

    def block(self) -> AbstractContextManager[None]:
        return _guarded(Layer("while", self._name), run_while, self._cond)


class Switch:
    """Runs the block of the first `case` whose condition holds, or else that of `default`."""

    def __init__(self, name: str | None = None) -> None:
        self._none_yet: Variable | None = None

    def __enter__(self) -> Switch:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def case(self, condition: Variable) -> AbstractContextManager[None]:
        fails = logical_not(_checked_condition(condition))
        if self._none_yet is not None:
            condition, fails = (logical_and(self._none_yet, c) for c in (condition, fails))
        self._none_yet = fails
        return _guarded(Layer("conditional_block"), run_if, condition)

    def default(self) -> AbstractContextManager[None]:
        if self._none_yet is None:
            raise ValueError("A Switch needs a case before its default.")
        return _guarded(Layer("conditional_block"), run_if, self._none_yet)


def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> Sequence[Any]:
    """Overwrites `loop_vars` with `body(*loop_vars)` for as long as `cond(*loop_vars)`."""
    going = cond(*loop_vars)
    with While(going, name=name).block():
        results = body(*loop_vars)
        assign_all(results if isinstance(results, (list, tuple)) else [results], loop_vars)
        assign(cond(*loop_vars), going)
    return loop_vars


def assign_all(sources: Any, targets: Any) -> None:
    """Assigns at once, so that a source may be another of the targets."""
    map_structure(assign, map_structure(assign, sources), targets)


def cond(
    pred: Variable,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    name: str | None = None,
) -> Any:
    """The result of one of two functions. Only the layers of that one run."""
    program, switch, results = default_main_program(), Switch(), None
    outside = program.current_block()
    for function in (true_fn, false_fn):
        with switch.default() if switch._none_yet else switch.case(pred):
            found = function and function()
            if found is not None:
                with program.inside(outside):
                    results = results or map_structure(lambda x: create_tensor(x.dtype), found)
                map_structure(assign, flatten(found), flatten(results))
    return results


def case(
    pred_fn_pairs: Sequence[tuple[Variable, Callable[[], Any]]],
    default: Callable[[], Any] | None = None,
    name: str | None = None,
) -> Any:
    """The result of the first function whose condition holds. Without `default`, the last is it."""
    (pred, function), *rest = pred_fn_pairs
    if not rest and default is None:
        return function()
    return cond(pred, function, (lambda: case(rest, default)) if rest else default)


@defines("select_input: Mask X* -> Out", "read")
def _select(mask: Tensor, *values: Value) -> Value:
    return values[int(mask)]


def is_empty(x: Variable, cond: Variable | None = None) -> Variable:
    return stored(apply(_is_empty, x, spec=Spec((1,), torch.bool)), cond)


@defines("is_empty: X -> Out", "drop")
def _is_empty(x: Tensor) -> Tensor:
    return torch.tensor([not x.numel()], device=x.device)


def Print(
    input: Variable,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    **what_to_print: object,
) -> Variable:
    """Prints `input` in each run that computes the result, which has the same value."""
    spec = check_variable(input, "The input of Print").spec
    return apply(_print, input, spec=spec, message=message or input.name, summarize=summarize)


@defines("print: In -> Out", "read")
def _print(x: Value, *, message: str = "", summarize: int = 20) -> Value:
    shown = rows_of(x).flatten()[: None if summarize < 0 else summarize]
    print(f"{message}: {describe(x)} {shown.tolist()}", file=sys.stderr)
    return x


def _checked_condition(condition: Variable) -> Variable:
    if check_variable(condition, "A condition").dtype != torch.bool:
        raise TypeError(f"A condition must be one bool, but is {condition}.")
    return condition


@contextmanager
def _guarded(layer: Layer, kernel: Kernel, condition: Variable) -> Iterator[None]:
    program = default_main_program()
    layer.block, block = program.current_block(), program.new_block()
    with program.inside(block):
        yield
    if kernel is run_while and condition.name not in block.outer_writes():
        raise ValueError(
            f"The block of this While never overwrites {condition.name}, so it could not end. "
            f"Pass it as cond= to a comparison.\nIn while, built at {layer.origin}"
        )
    layer.block.append(guarded_operator(layer.type, kernel, condition.name, block, layer.origin))


def guarded_operator(
    type: str, kernel: Kernel, condition: str, block: Block, origin: str
) -> Operator:
    writes = block.outer_writes()
    names = tuple(dict.fromkeys([condition, *block.outer_reads(*writes)]))
    attrs = {"names": names, "writes": writes}
    return Operator(type, kernel, names, writes, attrs, origin, "read", body=tuple(block.ops))


def run_while(
    *inputs: Value, body: Sequence[Operator], names: Sequence[str], writes: Sequence[str]
) -> list[Value]:
    values = dict(zip(names, inputs, strict=True))
    while rows_of(values[names[0]]):
        run_operators(body, values, inputs[0].device)
    return [values[name] for name in writes]


def run_if(
    *inputs: Value, body: Sequence[Operator], names: Sequence[str], writes: Sequence[str]
) -> list[Value]:
    values = dict(zip(names, inputs, strict=True))
    if rows_of(inputs[0]):
        run_operators(body, values, inputs[0].device)
    return [values[name] for name in writes]
