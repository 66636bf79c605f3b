"""Each kind of node as Triton code on tiles."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch

from unpadded.backends.triton import tiles
from unpadded.backends.triton.arithmetic import Arithmetic, inexpressible
from unpadded.backends.triton.elementwise import TYPES, full
from unpadded.backends.triton.limits import dot_depth, fold_depth, is_matrix_product
from unpadded.backends.triton.tiles import Shape, Tile, affine, along, counter, dims, in_bounds
from unpadded.backends.triton.values import Values
from unpadded.compiler.ir import Node, build
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.ir.maps import REDUCTIONS, identity


class Operations:
    def __init__(self, values: Values) -> None:
        self._values, self._source, self._let = values, values.source, values.source.let
        self.checks: list[Node] = []  # the nodes that can fail, each with its word of `faults`
        self._arithmetic = Arithmetic(self._source, self.checks)
        self._apply = self._arithmetic.apply
        self.panel_bytes = 0  # of the largest piece of a weight that one `tl.dot` takes
        self.weight_bytes = 0  # of the largest such weight

    def compute(self, node: Node) -> Tile:
        """The node's value for each row. For a total, that is one token's share."""
        kinds = {
            "map": self._map,
            "concat": self._concat,
            "reduce": self._reduce,
            "gather": self._gather,
            "scatter": self._scatter,
            "contract": self._contract,
        }
        if node.kind not in kinds:
            raise inexpressible(node)
        tile = kinds[node.kind](node)
        self._values.account_for(tile.shape, node.dtype)
        return tile

    def _map(self, node: Node) -> Tile:
        shape = self._values.shape_for(node.args)
        args = [self._values.read(arg, shape) for arg in node.args]
        live = [along("running", -1, shape), *in_bounds(shape)]
        return Tile(self._arithmetic.map(node, args, dims(shape), live), shape)

    def _concat(self, node: Node) -> Tile:
        values, outer, edges = self._values, node.outer, build.part_edges(node)
        if len({part.size for part in node.args}) == 1:
            # Equal parts get an axis of their own, so that no element changes its lane.
            shape: Shape = (outer, len(node.args), edges[1])
            parts = [values.read(part, (outer, 1, edges[1])) for part in node.args]
            starts: Sequence[int] = range(len(parts))
        else:
            shape, starts, parts = (outer, edges[-1]), edges, []
            for part, (start, stop) in zip(node.args, pairwise(edges), strict=True):
                inside = [f"{counter(1, shape)} >= {start}", f"{counter(1, shape)} < {stop}"]
                index = affine(shape, (stop - start, 1), -start)
                parts.append(values.take(part, index, shape, [*inside, *in_bounds(shape)]))
        joined = parts[0]
        for part_value, start in zip(parts[1:], starts[1:], strict=False):
            joined = self._source.where([f"{counter(1, shape)} >= {start}"], part_value, joined)
        return self._squeeze(Tile(joined, shape))

    def _reduce(self, node: Node) -> Tile:
        op, outer, n, inner = node.reduction
        shape, axis = tiles.squeezed(outer, n, inner), int(outer > 1)
        terms = Tile(self._values.read(node.args[0], shape), shape)
        conditions = [f"{counter(axis, shape)} < {n}"] if n != tiles.rounded(n) else []
        return self._fold(op, node.dtype, terms, axis, conditions)

    def _gather(self, node: Node) -> Tile:
        (source, index), shape = node.args, (node.args[1].size, node.inner)
        rows = self._values.read(index, (index.size, 1))
        rows += ".to(tl.int32)" if source.size < 2**31 else ""
        elements = f"{rows} * {node.inner} + {counter(1, shape)}"
        taken = self._values.take(source, elements, shape, in_bounds(shape))
        return self._squeeze(Tile(taken, shape))

    def _scatter(self, node: Node) -> Tile:
        """Every row of the result looks at every index, so no two lanes write to one place."""
        (op, inner), (source, index) = node.scatter, node.args
        shape = (node.size // inner, inner)
        depth = fold_depth(index.size, shape)
        result = self._accumulator(op, node.dtype, dims(shape))
        with self._source.chunks(index.size, depth) as start:
            wide = (depth, *shape)
            given = self._chunk(source, (index.size, 1, inner), 0, depth, start)
            targets = self._chunk(index, (index.size, 1, 1), 0, depth, start)
            hits = [f"{targets} == {counter(1, wide)}"]
            hits += [f"{start} + {counter(0, wide)} < {index.size}"] if index.size % depth else []
            folded = self._fold(op, node.dtype, Tile(given, wide), 0, hits).name
            self._source.line(
                f"{result} = {self._apply(REDUCTIONS[op], node.dtype, result, folded)}"
            )
        return self._squeeze(Tile(result, shape))

    def _contract(self, node: Node) -> Tile:
        (left, right), (groups, m, k, n) = node.args, node.contraction
        if is_matrix_product(node) and right in self._values.pointers:
            return self._dot(node)
        shape = (groups, m, n)
        depth = fold_depth(k, shape)
        result = self._accumulator("sum", node.dtype, dims(shape))
        with self._source.chunks(k, depth) as start:
            wide = (groups, m, depth, n)
            a = self._chunk(left, (groups, m, k, 1), 2, depth, start)
            b = self._chunk(right, (groups, 1, k, n), 2, depth, start)
            terms = Tile(self._apply("mul", node.dtype, a, b), wide)
            inside = [f"{start} + {counter(2, wide)} < {k}"] if k % depth else []
            folded = self._fold("sum", node.dtype, terms, 2, inside).name
            self._source.line(f"{result} = {self._apply('add', node.dtype, result, folded)}")
        return self._squeeze(Tile(result, shape))

    def _dot(self, node: Node) -> Tile:
        """The weight streams through shared memory a panel at a time: whole, it would not fit."""
        (left, right), (groups, m, k, n), let = node.args, node.contraction, self._let
        depth = dot_depth(k, (groups, n), node.dtype)
        panel = (groups, depth, n)
        self.panel_bytes = max(self.panel_bytes, tiles.lanes(panel) * node.dtype.itemsize)
        self.weight_bytes = max(self.weight_bytes, right.nbytes)
        batch = f"{tiles.rounded(groups)}, " if groups > 1 else ""
        rows, columns = f"ROWS * {tiles.rounded(m)}", tiles.rounded(n)
        result = self._accumulator("sum", node.dtype, f"[{batch}{rows}, {columns}]")
        with self._source.chunks(k, depth) as start:
            a = self._chunk(left, (groups, m, k), 2, depth, start)
            if k % depth:
                a = self._source.where(
                    [f"{start} + {counter(2, (groups, m, depth))} < {k}"], a, "0"
                )
            a = let(f"tl.permute({a}, [1, 0, 2, 3])") if groups > 1 else a
            a = let(f"tl.reshape({a}, [{batch}{rows}, {depth}])")
            b = self._values.panel(right, (groups, k, n), depth, start)
            operands = "PRECISION" if node.dtype is torch.float32 else '"ieee"'
            precision = f"input_precision={operands}, out_dtype={TYPES[node.dtype]}"
            self._source.line(f"{result} = tl.dot({a}, {b}, {result}, {precision})")
        if groups > 1:
            result = let(f"tl.reshape({result}, [{batch}ROWS, {tiles.rounded(m)}, {columns}])")
            result = let(f"tl.permute({result}, [1, 0, 2, 3])")
        shape = tiles.squeezed(groups, m, n)
        return Tile(let(f"tl.reshape({result}, {dims(shape)})"), shape)

    def _chunk(self, node: Node, shape: Shape, axis: int, depth: int, start: str) -> str:
        """`depth` slices along `axis` of `node`, taken as `shape`."""
        extent, strides = shape[axis], row_major(shape)
        if depth == tiles.rounded(extent):
            return self._values.read(node, shape)
        part = (*shape[:axis], depth, *shape[axis + 1 :])
        inside = [f"{start} + {counter(axis, part)} < {extent}"] if extent % depth else []
        index = affine(part, strides, f"{start} * {strides[axis]}")
        return self._values.take(node, index, part, [*inside, *in_bounds(part)])

    def _fold(
        self, op: str, dtype: torch.dtype, terms: Tile, axis: int, conditions: Sequence[str]
    ) -> Tile:
        """Reduces one axis, over the lanes where the `conditions` hold."""
        value, shape = terms
        self._values.account_for(shape, dtype)
        value = self._source.where(conditions, value, full(dims(shape), identity(op, dtype), dtype))
        value = self._arithmetic.fold(op, dtype, value, dims(shape), axis + 1)
        return Tile(value, (*shape[:axis], *shape[axis + 1 :]))

    def _accumulator(self, op: str, dtype: torch.dtype, extents: str) -> str:
        return self._source.variable(full(extents, identity(op, dtype), dtype))

    def _squeeze(self, tile: Tile) -> Tile:
        shape = tiles.squeezed(*tile.shape)
        return Tile(self._values.reshape(tile, shape), shape)
