"""A frozen program as JSON, all but the bytes of its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded._tree import flatten
from unpadded.compiler.ir import Node, Rate, build
from unpadded.compiler.record import Arguments, Derived
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.precision import PRECISIONS
from unpadded.export.fields import dtype_named, integer, items, name_of, require, typed
from unpadded.export.graph import MAX_EDGES, decode_graph, encode_graph
from unpadded.export.program import FrozenProgram, Interface, LeafType
from unpadded.export.trees import MAX_PARTS, TreeDecoder, encode_tree

_TREES = ("x", "state", "static", "y")


def encode_program(program: FrozenProgram) -> dict[str, Any]:
    interface, loop = program.interface, program.loop
    types = iter([*interface.arguments.leaves, *interface.ys])
    trees = [encode_tree(tree, types) for tree in (*interface.trees, interface.y_tree)]
    nodes, results = encode_graph(loop.inputs, [*loop.next_states, *loop.emitted])
    return {
        "name": interface.name,
        "precision": program.precision,
        **dict(zip(_TREES, trees, strict=True)),
        "ragged_axes": program.ragged_axes,
        "nonempty": list(program.nonempty),
        "derived": [list(derived) for derived in program.derived],
        "weights": [[name_of(weight.dtype), weight.numel()] for weight in program.weights],
        "checks": list(program.checks),
        "nodes": nodes,
        "results": results,
    }


def decode_program(document: Any, data: memoryview) -> FrozenProgram:
    """Raises, with a clause that says why, unless the program is safe to compile and to run."""
    interface, precision = _interface(typed(document, dict)), typed(document["precision"], str)
    require(precision in PRECISIONS, f"it names an unknown precision, {precision!r:.40}")
    arguments = _arguments(interface.arguments, document["ragged_axes"])
    axes = max((node.ragged_axis for node in arguments.statics), default=0)
    nonempty = [integer(axis, 1, axes) for axis in items(document["nonempty"], axes)]
    derived = [Derived(*items(entry, 2)) for entry in items(document["derived"], 2 * axes + 1)]
    weights = _weights(document["weights"], data)

    inputs = [*arguments.leaves, *(_derived(at, each, axes) for at, each in enumerate(derived))]
    for at, weight in enumerate(weights):
        inputs.append(build.placeholder(f"weight {at}", weight.numel(), weight.dtype, Rate.WEIGHT))
    nodes = decode_graph(inputs, document["nodes"])
    results = [
        nodes[integer(at, 0, len(nodes) - 1)] for at in items(document["results"], MAX_PARTS)
    ]
    _check_results(results, [*interface.arguments.states, *interface.ys])
    states = len(arguments.states)
    loop = Loop(inputs, arguments.states, results[:states], results[states:], [], [], False)
    checks = [typed(line, str) for line in items(document.get("checks", []), MAX_EDGES)]
    loop = loop.rewritten(list)
    return FrozenProgram(interface, precision, loop, derived, nonempty, weights, checks)


def _interface(document: dict[str, Any]) -> Interface:
    decode = TreeDecoder()
    places, trees = zip(*(flatten(decode(document[name])) for name in _TREES), strict=True)
    xs, states, statics, ys = ([decode.leaves[at] for at in part] for part in places)
    require(xs, "it has no input")
    require(all(None not in t.features for t in (*xs, *states, *ys)), "only a static may be ragged")
    name = typed(document["name"], str)
    return Interface(name, trees[:3], Arguments(xs, states, statics), trees[3], ys)


def _arguments(types: Arguments[LeafType], ragged_axes: Any) -> Arguments[Node]:
    def inputs(root: str, leaves: Sequence[LeafType], rate: Rate, axes: list[int]) -> list[Node]:
        return [
            build.placeholder(f"{root}[{at}]", leaf.carrier.size, leaf.carrier.dtype, rate, axis)
            for at, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
        ]

    axes: list[int] = []
    for leaf, axis in zip(types.statics, items(ragged_axes, MAX_PARTS), strict=True):
        # A batch has them numbered in the order of their first use.
        least, most = (1, max(axes, default=0) + 1) if None in leaf.features else (0, 0)
        axes.append(integer(axis, least, most))
    return Arguments(
        inputs("xs", types.xs, Rate.TOKEN, [0] * len(types.xs)),
        inputs("state", types.states, Rate.STEP, [0] * len(types.states)),
        inputs("static", types.statics, Rate.SEQUENCE, axes),
    )


def _derived(at: int, derived: Derived, axes: int) -> Node:
    name = f"derived {at}"
    if derived == Derived("seeds"):
        return build.placeholder(name, 2, torch.int32, Rate.TOKEN)
    require(derived.kind in ("lengths", "positions"), "it has an unknown kind of input")
    axis = integer(derived.ragged_axis, 1, axes) * (derived.kind == "positions")
    return build.placeholder(name, 1, torch.int64, Rate.SEQUENCE, axis)


def _weights(entries: Any, data: memoryview) -> list[Tensor]:
    types = [(dtype_named(dtype), integer(size, 1)) for dtype, size in items(entries, MAX_EDGES)]
    nbytes = sum(dtype.itemsize * size for dtype, size in types)
    require(nbytes == len(data), f"it lists {nbytes:,} bytes of weights, but has {len(data):,}")
    weights = [torch.empty(size, dtype=dtype, device="cpu") for dtype, size in types]
    for weight in weights:
        bytes_of(weight)[:], data = data[: weight.nbytes], data[weight.nbytes :]
    return weights


def bytes_of(weight: Tensor) -> memoryview:
    return weight.view(-1).view(torch.uint8).numpy().data


def _check_results(results: Sequence[Node], types: list[LeafType]) -> None:
    error_flag = [LeafType(torch.bool, ())] * (len(results) == len(types) + 1)
    expected = [(leaf.carrier.dtype, leaf.carrier.size, 0) for leaf in types + error_flag]
    actual = [(node.dtype, node.size, node.ragged_axis) for node in results]
    require(actual == expected, "its results are not of the types that it lists")
