"""Working out, once, what a run with given feeds and fetches has to compute."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from unpadded.fluid.framework import Program
from unpadded.fluid.operators import Kernel, Operator
from unpadded.fluid.variable import Variable


@dataclass(frozen=True)
class ExecutionPlan:
    operators: tuple[Operator, ...]
    reads: tuple[str, ...]  # from the scope
    writes: tuple[str, ...]  # to the scope
    is_differentiated: bool


def prune(
    program: Program,
    operators: Sequence[Operator],
    fed: Collection[str],
    fetched: Iterable[str],
    with_updates: bool,
) -> tuple[list[Operator], tuple[str, ...], tuple[str, ...]]:
    """The operators that lead to a fetch or, `with_updates`, to a persistable variable.

    With them come the names that they read from the scope, and those that they write to it.
    """
    block = program.global_block()
    needed = dict.fromkeys(block.var(name).name for name in fetched)
    kept: list[Operator] = []
    writes: dict[str, None] = {}
    for operator in reversed(operators):
        stored = [name for name in operator.outputs if with_updates and block.var(name).persistable]
        given = set(fed).difference(operator.inputs)  # a feed stands in for what would compute it
        if stored or any(name in needed and name not in given for name in operator.outputs):
            kept.append(operator)
            writes.update(dict.fromkeys(stored))
            for name in operator.outputs:
                needed.pop(name, None)
            needed.update(dict.fromkeys(filter(None, operator.inputs)))
    kept.reverse()
    reads = tuple(name for name in needed if name not in fed)
    for name in reads:
        if not block.var(name).persistable:
            raise ValueError(f"This run needs {name}, which is neither fed nor computed. Feed it.")
    return kept, reads, tuple(writes)


def make_plan(
    program: Program,
    operators: Sequence[Operator],
    fed: Collection[str],
    fetched: Iterable[str],
    *,
    with_updates: bool = True,
) -> ExecutionPlan:
    kept, reads, writes = prune(program, operators, fed, fetched, with_updates)
    backward = [operator for operator in kept if operator.role == "backward"]
    watched = {name for op in backward for name in op.inputs[-len(op.outputs) :] if name}
    variables = {variable.name: variable for variable in program.list_vars()}
    entering = [_mark(_watch, name) for name in (*fed, *reads) if name in watched]
    marked = _with_marks(_with_graph_settings(kept), variables, watched)
    return ExecutionPlan((*entering, *marked), reads, writes, bool(backward))


def _with_graph_settings(operators: Sequence[Operator]) -> list[Operator]:
    """Keeps autograd's graph, or extends it, only for a later backward pass that needs it."""
    result: list[Operator] = []
    differentiated: set[str | None] = set()
    for operator in reversed(operators):
        is_upstream = not differentiated.isdisjoint(operator.outputs)
        if operator.role == "backward":
            settings = {"retain_graph": bool(differentiated), "create_graph": is_upstream}
            operator = operator._replace(attrs={**operator.attrs, **settings})
        if is_upstream or operator.role == "backward":
            differentiated.update(operator.inputs)
        result.append(operator)
    return result[::-1]


def _with_marks(
    operators: Sequence[Operator], variables: dict[str, Variable], watched: Collection[str]
) -> tuple[Operator, ...]:
    """Starts and stops gradients. `stop_gradient` may be set at any time after a layer is built."""
    result = []
    for operator in operators:
        if operator.body is not None:
            inputs = operator.attrs["signature"].arguments if "signature" in operator.attrs else ()
            stops = [_mark(Tensor.detach, name) for name in inputs if _is_stopped(variables[name])]
            body = (*stops, *_with_marks(operator.body, variables, ()))
            operator = operator._replace(body=body)
        result.append(operator)
        for name in operator.outputs if operator.role == "forward" else ():
            if operator.inputs and _is_stopped(variables[name]):
                result.append(_mark(Tensor.detach, name))
            if name in watched:
                result.append(_mark(_watch, name))
    return tuple(result)


def _is_stopped(variable: Variable) -> bool:
    return variable.stop_gradient and variable.dtype.is_floating_point and not variable.is_array


def _watch(rows: Tensor) -> Tensor:
    return rows if rows.requires_grad else rows.detach().requires_grad_()


def _mark(kernel: Kernel, name: str) -> Operator:
    return Operator("gradients", kernel, (name,), (name,), {}, f"the declaration of {name}")
