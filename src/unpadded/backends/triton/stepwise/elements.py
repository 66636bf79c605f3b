"""Any elements of any value of one row, as Triton expressions."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from unpadded.backends.triton import tiles
from unpadded.backends.triton.arithmetic import Arithmetic
from unpadded.backends.triton.elementwise import TYPES, full, nearest
from unpadded.backends.triton.source import Source
from unpadded.compiler.ir import Layout, Node, build
from unpadded.compiler.ir.maps import identity
from unpadded.compiler.record.carriers import HALF


class Lanes(NamedTuple):
    """The index of an element in each lane. It is only good where all of `live` hold."""

    element: str
    live: tuple[str, ...]


class Elements:
    """The values of one loop nest. All have the shape `dims`.

    `address` gives the start of the row of a value that is to be loaded, and otherwise `None`.
    """

    def __init__(
        self,
        source: Source,
        arithmetic: Arithmetic,
        address: Callable[[Node], str | None],
        dims: str,
    ) -> None:
        self._source, self._let, self._arithmetic = source, source.let, arithmetic
        self._address, self._dims = address, dims
        self._known: dict[tuple[Node, Lanes], str] = {}

    def at(self, node: Node, lanes: Lanes) -> str:
        lanes = Lanes(self._let(lanes.element), lanes.live)
        if (node, lanes) not in self._known:
            self._known[node, lanes] = self._compute(node, lanes)
        return self._known[node, lanes]

    def term(self, node: Node, lanes: Lanes, number: str) -> str:
        """Of each element of a fold, the term with that `number`."""
        live = lanes.live

        def read(arg: Node, shape: list[int], strides: list[int], stride: int) -> str:
            first = tiles.through(Layout.of(shape, strides), lanes.element)
            return self.at(arg, Lanes(f"{first} + {number} * {stride}", live))

        if node.kind == "reduce":
            _, outer, n, inner = node.reduction
            return read(node.args[0], [outer, inner], [n * inner, 1], inner)
        if node.kind == "contract":
            (left, right), (groups, m, k, n) = node.args, node.contraction
            a = read(left, [groups, m, n], [m * k, k, 0], 1)
            b = read(right, [groups, m, n], [k * n, 0, 1], n)
            if node.is_widening and not node.dtype.is_floating_point:
                a, b = (f"{factor}.to({TYPES[node.dtype]})" for factor in (a, b))
            return self._arithmetic.apply("mul", node.dtype, a, b)
        # Every row of the result looks at every index, so no two lanes write to one place.
        (op, inner), (values, index) = node.scatter, node.args
        hit = f"{self.at(index, Lanes(number, live))} == {lanes.element} // {inner}"
        value = read(values, [node.size // inner, inner], [0, 1], inner)
        return self._source.where([hit], value, self.identity(op, node))

    def identity(self, op: str, node: Node) -> str:
        return full(self._dims, identity(op, node.dtype), node.dtype)

    def _compute(self, node: Node, lanes: Lanes) -> str:
        index, live = lanes
        if node.kind == "constant":
            return self._let(full(self._dims, node.number, node.dtype))
        if address := self._address(node):
            mask = f", {self._let(tiles.all_of(live))}, 0" if live else ""
            widened = ".to(tl.float32)" if node.dtype in HALF else ""
            return self._let(f"tl.load({address} + {index}{mask}){widened}")
        if node.kind == "map":
            args = [self.at(arg, lanes) for arg in node.args]
            return self._arithmetic.map(node, args, self._dims, live)
        if node.kind == "view":
            return self.at(node.args[0], Lanes(tiles.through(node.layout, index), live))
        if node.kind == "gather":
            row = self.at(node.args[1], Lanes(f"{index} // {node.inner}", live))
            element = f"{row} * {node.inner} + {index} % {node.inner}"
            return self.at(node.args[0], Lanes(element, live))
        if node.kind == "concat":
            return self._concat(node, lanes)
        only = self._let(f"{index} * 0")  # an outer product, or a scatter of one row
        return self._let(nearest(self.term(node, lanes, only), node.dtype))

    def _concat(self, node: Node, lanes: Lanes) -> str:
        edges, index = build.part_edges(node), lanes.element
        column = index if node.outer == 1 else self._let(f"{index} % {edges[-1]}")
        joined = ""
        for part, (start, stop) in zip(node.args, pairwise(edges), strict=True):
            inside = [f"{column} >= {start}"] * (start > 0)
            inside += [f"{column} < {stop}"] * (stop < edges[-1])
            within = Layout.of([node.outer, edges[-1]], [stop - start, 1], -start)
            value = self.at(part, Lanes(tiles.through(within, index), (*lanes.live, *inside)))
            joined = self._source.where(inside, value, joined) if joined else value
        return joined
