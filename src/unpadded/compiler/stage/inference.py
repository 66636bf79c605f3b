"""The forms of a forward loop that only inference has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from unpadded.compiler.ir import Node, Rate, build
from unpadded.compiler.ir.evaluate import Rows, Values, evaluate, flat
from unpadded.compiler.stage.loop import Loop

_MOST_TABLE = 2**22  # elements


def fold_weights(loop: Loop) -> tuple[Loop, list[Node]]:
    """Makes an input of each value that depends on weights alone, and returns those values.

    The new inputs take the place of the weights, and come after all the others.
    """
    # A view costs nothing, and may be far larger than its source. A table has to be in memory.
    read = (
        arg if node.kind == "gather" else arg.window[0]
        for node in loop.nodes
        if node.rate > Rate.WEIGHT
        for arg in node.args
    )
    folded = [n for n in dict.fromkeys(read) if n.rate <= Rate.WEIGHT and n.kind != "constant"]
    inputs = {
        node: build.placeholder(f"folded {at}", node.size, node.dtype, Rate.WEIGHT)
        for at, node in enumerate(folded)
    }
    kept = [node for node in loop.inputs if node.rate > Rate.WEIGHT]
    loop = loop.rewritten(partial(build.substitute, replacements=inputs))
    return replace(loop, inputs=[*kept, *inputs.values()]), folded


def work_out(folded: Sequence[Node], weights: Values) -> list[Tensor]:
    """The values of what was folded, which may share their memory with `weights`."""
    values = {node: tensor.detach().reshape(1, node.size) for node, tensor in weights.items()}
    with torch.autocast("cpu", enabled=False):
        evaluate(folded, values, Rows(1, torch.device("cpu")))
    return [flat(values[node]).contiguous() for node in folded]


def single_step(loop: Loop, statics: Sequence[Node] = ()) -> Loop:
    """One step of `loop`, for rows that each bring their own state, and these `statics`.

    It has no states. It emits the next states of `loop`, and then what that emits.
    """
    by_row = {
        node: build.placeholder(f"{node.name} of a row", node.size, node.dtype, Rate.TOKEN)
        for node in (*loop.states, *statics)
    }
    inputs = [by_row.get(node, node) for node in loop.inputs]
    emitted = build.substitute([*loop.next_states, *loop.emitted], by_row)
    return Loop(inputs, [], [], emitted, [], [], False).rewritten(list)


def table_products(loop: Loop) -> list[tuple[int, int]]:
    """The rows of each table that `tabulated` can multiply, and the multiply-adds for each row."""
    products = ((_rows_looked_up(node), node) for node in loop.nodes)
    return [(rows, node.size * node.contraction.k) for rows, node in products if rows]


def tabulated(loop: Loop, most_rows: int = _MOST_TABLE) -> Loop:
    """`table[index] @ weight` as `(table @ weight)[index]`, for tables of up to so many rows."""

    def rule(node: Node) -> Node:
        if not 0 < (rows := _rows_looked_up(node)) <= most_rows:
            return node
        (table, index), weight, (_, _, k, n) = node.args[0].args, node.args[1], node.contraction
        return build.gather(build.contract(table, weight, 1, rows, k, n), index, n)

    return loop.rewritten(partial(build.rewrite, rule=rule))


def _rows_looked_up(node: Node) -> int:
    if node.kind != "contract" or node.args[0].kind != "gather" or not node.varies:
        return 0
    (lookup, weight), (groups, _, k, n) = node.args, node.contraction
    table = lookup.args[0]
    is_fixed = table.rate is weight.rate is Rate.WEIGHT and not node.is_widening
    rows = table.size // k
    return rows if is_fixed and (groups, k) == (1, lookup.inner) and rows * n <= _MOST_TABLE else 0
