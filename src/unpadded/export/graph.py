"""A graph as JSON: a list of `[op, arguments, *attributes]`, numbered on from the inputs.

Native code trusts a graph, so one that is read is built anew by the constructors that verify it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unpadded.compiler.ir import Layout, Node, Rate, ancestors, build
from unpadded.compiler.ir.maps import COMPARISONS, MAPS, TRANSCENDENTAL
from unpadded.compiler.ir.node import intern
from unpadded.compiler.stage.precision import can_be_narrow
from unpadded.export.fields import (
    MAX_SIZE,
    dtype_named,
    integer,
    items,
    name_of,
    require,
    trusted_dtype,
    typed,
)
from unpadded.export.trees import MAX_AXES

MAX_EDGES = 30_000
MAX_ROW_SIZE = 2**28  # the elements of all the values of one row
# A view of a weight is copied when it is packed, and may repeat what is stored any number of times.
_FREE_VIEWED_BYTES, _VIEWED_FOR_EACH_STORED = 2**23, 32


def encode_graph(inputs: Sequence[Node], roots: Sequence[Node]) -> tuple[list[Any], list[int]]:
    """The nodes, and the numbers of the roots."""
    nodes = ancestors(roots, inputs)
    numbers = {node: at for at, node in enumerate([*inputs, *nodes])}
    entries = []
    for node in nodes:
        op, *attributes = _encode(node)
        entries.append([op, [numbers[arg] for arg in node.args], *attributes])
    return entries, [numbers[root] for root in roots]


def _encode(node: Node) -> list[Any]:
    if node.is_total:
        each = ["identity"] if node.kind == "map" else _encode_operation(node)
        return ["total", int(node.rate), *each]
    return _encode_operation(node)


def _encode_operation(node: Node) -> list[Any]:
    match node.kind:
        case "literal":
            return ["literal", node.data.hex(), name_of(node.dtype)]
        case "constant":
            return ["constant", node.number, node.size, name_of(node.dtype)]
        case "map" if node.op == "cast":
            return ["cast", name_of(node.dtype)]
        case "map" if node.op == "copy":
            return ["spread", node.ragged_axis] if node.is_spread else ["for_each_token"]
        case "map":
            return ["check_index"] if node.op == "check_index" else ["map", node.op]
        case "view":
            return ["view", *node.layout]
        case "reduce":
            return ["reduce", *node.reduction]
        case "contract":
            return ["contract", name_of(node.dtype), *node.contraction]
        case "scatter":
            return ["scatter", node.scatter.op, node.size // node.scatter.inner, node.scatter.inner]
        case "concat" | "gather" | "pool":
            return [node.kind, node.attr]
    raise ValueError(f"it computes {node!r} in torch")


def decode_graph(inputs: Sequence[Node], entries: Any) -> list[Node]:
    """The inputs, and then the nodes."""
    nodes, edges = [*inputs], 0
    axes = {0, *(node.ragged_axis for node in inputs)}
    for entry in items(entries, MAX_EDGES):
        op, numbers, *attributes = items(entry, 7)
        args = [nodes[integer(at, 0, len(nodes) - 1)] for at in items(numbers, MAX_EDGES)]
        edges += len(args)
        require(edges <= MAX_EDGES, f"its operations have over {MAX_EDGES:,} arguments in all")
        require(typed(op, str) in _DECODERS, f"it has an unknown operation, {op!r:.40}")
        require(len({arg.ragged_axis for arg in args} - {0}) < 2, "it mixes two ragged axes")
        node = _DECODERS[op](args, *attributes)
        require(node.ragged_axis in axes, "it uses a ragged axis that no input has")
        is_stored = node.kind in ("input", "constant", "view")
        require(is_stored or node.rate > Rate.WEIGHT, "it computes from weights alone")
        is_moved = op in ("view", "contract")
        require(is_moved or all(a.dtype is not torch.bfloat16 for a in args), _BFLOAT16)
        nodes.append(node)
    _check_sizes(nodes)
    return nodes


def decode_nodes(inputs: Sequence[Node], entries: Any) -> list[Node]:
    """Like `decode_graph`, for any loop, and from a source that is trusted as code is."""
    nodes = [*inputs]
    for op, numbers, *attributes in entries:
        nodes.append(_ALL_DECODERS[op]([nodes[at] for at in numbers], *attributes))
    return nodes


def _literal(args: list[Node], data: str, dtype_name: str) -> Node:
    content, dtype = bytes.fromhex(data), trusted_dtype(dtype_name)
    return intern("literal", (), content, len(content) // dtype.itemsize, dtype)


def _total(args: list[Node], rate: int, op: str, *attributes: Any) -> Node:
    return build.total(_ALL_DECODERS[op](args, *attributes), Rate(rate))


def _check_sizes(nodes: Sequence[Node]) -> None:
    row = sum(node.size for node in nodes if node.rate > Rate.WEIGHT)
    require(row <= MAX_ROW_SIZE, f"one row of it has over {MAX_ROW_SIZE:,} numbers")
    weights = [node for node in nodes if node.rate <= Rate.WEIGHT]
    stored = sum(node.nbytes for node in weights if node.kind == "input")
    tables = {node.args[0] for node in nodes if node.kind == "gather"}
    matrices = {node.args[1] for node in nodes if node.kind == "contract"}
    sources = {node.args[0] for node in nodes if node.kind == "view"}
    viewed = sum(node.nbytes for node in (tables | matrices | sources).intersection(weights))
    limit = _FREE_VIEWED_BYTES + _VIEWED_FOR_EACH_STORED * stored
    require(viewed <= limit, f"its {stored:,} bytes of weights would unpack to {viewed:,}")


def _constant(args: list[Node], number: Any, size: Any, dtype_name: Any) -> Node:
    dtype = dtype_named(dtype_name)
    require(not args and dtype is not torch.bfloat16, "it has a malformed constant")
    if dtype.is_floating_point or dtype is torch.bool:
        require(type(number) in (float, int, bool), "it has a constant that is no number")
    else:
        integer(number, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return build.constant(number, integer(size), dtype)


def _map(args: list[Node], op: Any) -> Node:
    dtypes = tuple(arg.dtype for arg in items(args, 3))
    require(_is_defined(typed(op, str), dtypes), f"{op!r:.40} is not defined on {dtypes}")
    return build.apply(op, *args)


@functools.lru_cache(maxsize=1024)
def _is_defined(op: str, dtypes: tuple[torch.dtype, ...]) -> bool:
    if op in TRANSCENDENTAL and not dtypes[-1].is_floating_point:
        return False
    try:
        result = MAPS[op](*(torch.ones(1, dtype=dtype, device="cpu") for dtype in dtypes))
    except (KeyError, RuntimeError, TypeError):
        return False
    return getattr(result, "dtype", None) is (torch.bool if op in COMPARISONS else dtypes[-1])


def _cast(args: list[Node], dtype_name: Any) -> Node:
    (node,), dtype = args, dtype_named(dtype_name)
    require(dtype is not torch.bfloat16 or node.dtype is torch.float32, _BFLOAT16)
    return build.cast(node, dtype)


def _check_index(args: list[Node]) -> Node:
    index, bound = args
    require(bound.kind == "constant", "an index has no fixed bound")
    return build.check_index(index, integer(bound.number))


def _view(args: list[Node], shape: Any, strides: Any, offset: Any) -> Node:
    (source,), extents = args, [integer(extent, 1) for extent in items(shape, MAX_AXES)]
    steps = [integer(stride, -MAX_SIZE) for stride in items(strides, MAX_AXES)]
    layout = Layout.of(extents, steps, integer(offset))
    integer(layout.size)
    return build.view(source, layout)


def _contract(args: list[Node], dtype_name: Any, *sizes: Any) -> Node:
    (left, right), (groups, m, k, n) = args, (integer(size, 1) for size in sizes)
    product = build.contract(left, right, groups, m, k, n, dtype_named(dtype_name))
    require(product.kind == "contract" and product.dtype is not torch.bfloat16, _PRODUCT)
    is_narrow = left.dtype is right.dtype and can_be_narrow(product)
    require(is_narrow or not product.is_widening, _PRODUCT)
    return product


def _unary(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda args, *attributes: function(*items(args, 1), *attributes)


def _sizes(*sizes: Any) -> list[int]:
    return [integer(size, 1) for size in sizes]


def _scatter(args: list[Node], op: Any, n: Any, inner: Any) -> Node:
    values, index = args
    return build.scatter(op, values, index, *_sizes(n, inner))


def _gather(args: list[Node], inner: Any) -> Node:
    source, index = args
    return build.gather(source, index, integer(inner, 1))


_BFLOAT16, _PRODUCT = "it has bfloat16 outside a product", "it has a malformed product"
_DECODERS: dict[str, Callable[..., Node]] = {
    "constant": _constant,
    "map": _map,
    "cast": _cast,
    "check_index": _check_index,
    "for_each_token": _unary(build.for_each_token),
    "spread": _unary(lambda node, axis: build.spread(node, integer(axis, 1))),
    "view": _view,
    "concat": lambda args, outer: build.concat(args, integer(outer, 1)),
    "reduce": _unary(lambda node, op, *sizes: build.reduce(op, node, *_sizes(*sizes))),
    "contract": _contract,
    "gather": _gather,
    "scatter": _scatter,
    "pool": _unary(lambda node, op: build.pool(op, node)),
}
_ALL_DECODERS: dict[str, Callable[..., Node]] = {
    **_DECODERS,
    "literal": _literal,
    "total": _total,
    "identity": _unary(lambda node: node),
    "constant": lambda _, number, size, dtype: build.constant(number, size, trusted_dtype(dtype)),
    "cast": _unary(lambda node, dtype: build.cast(node, trusted_dtype(dtype))),
    "map": lambda args, op: build.apply(op, *args),
    "contract": lambda args, dtype, g, m, k, n: build.contract(
        args[0], args[1], g, m, k, n, trusted_dtype(dtype)
    ),
}
