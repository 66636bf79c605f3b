"""Where each value of a step is, and how to read it in the shape that its user wants."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unpadded.backends.triton import tiles
from unpadded.backends.triton.elementwise import full
from unpadded.backends.triton.source import Source
from unpadded.backends.triton.tiles import Shape, Tile, affine, all_of, along, dims, in_bounds
from unpadded.compiler.ir import Layout, Node, Rate
from unpadded.compiler.ir.layout import common_shape, row_major

# For an array with rows: the kernel's variables that pick a program's rows, and that mask them.
_ROWS = {Rate.SEQUENCE: ("rank", "present"), Rate.TOKEN: ("slot", "running")}


class Values:
    """What a step computes is in `tiles`, and what it is given is behind `pointers`."""

    def __init__(self, source: Source, pointers: dict[Node, str]) -> None:
        self.source, self.pointers = source, pointers
        self.tiles: dict[Node, Tile] = {}
        self.widest_bytes = 1  # of one row of any tile

    def account_for(self, shape: Shape, dtype: torch.dtype) -> None:
        self.widest_bytes = max(self.widest_bytes, tiles.lanes(shape) * max(dtype.itemsize, 4))

    def shape_for(self, nodes: Sequence[Node]) -> Shape:
        """A shape in which to combine `nodes` that moves few of them between lanes."""
        shape = tiles.squeezed(nodes[0].size)
        most_lanes = 2 * tiles.lanes(shape)
        for node in nodes:
            own = self.tiles[node].shape if node in self.tiles else self._window(node)[1].shape
            finer = common_shape(shape, own)
            if finer is not None and tiles.lanes(finer) <= most_lanes:
                shape = finer
        return shape

    def read(self, node: Node, shape: Shape) -> str:
        """`node` as a tile of `shape`."""
        self.account_for(shape, node.dtype)
        if node.kind == "constant":
            return self.source.let(full(dims(shape), node.number, node.dtype))
        base, layout = self._window(node)
        strides = layout.strides_over(shape)
        if strides is None:
            return self.take(node, affine(shape, row_major(shape)), shape, in_bounds(shape))
        distinct = tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))
        tile = self.tiles.get(base)
        is_whole = Layout.of(distinct, strides, layout.offset).is_whole(base.size)
        if tile and is_whole and tiles.packing(tile.shape) == tiles.packing(distinct):
            value = self.reshape(tile, distinct)
        else:
            index = affine(distinct, strides, layout.offset)
            value = self.take(base, index, distinct, in_bounds(distinct))
        return value if distinct == shape else self._broadcast(value, shape)

    def take(self, node: Node, index: str, shape: Shape, conditions: Sequence[str]) -> str:
        """The elements `index` of `node`. The index is only good where the `conditions` hold."""
        self.account_for(shape, node.dtype)
        let = self.source.let
        if node.kind == "constant":
            return self.read(node, shape)
        if node in self.pointers:
            return self.load(self.pointers[node], node.rate, node.size, index, shape, conditions)
        if node not in self.tiles:
            return self.take(
                node.args[0], tiles.through(node.layout, let(index)), shape, conditions
            )
        tile = self.tiles[node]
        if node.size == 1:
            return self._broadcast(self.reshape(tile, (1,) * len(shape)), shape)
        lane = self.source.where(conditions, let(tiles.lane_of(let(index), tile.shape)), "0")
        return self._gather(tile, lane, shape)

    def load(
        self, pointer: str, rate: Rate, size: int, index: str, shape: Shape, when: Sequence[str]
    ) -> str:
        address, mask = self._access(pointer, rate, size, index, shape, when)
        value = self.source.let(f"tl.load({address}{f', {mask}, 0' if mask else ''})")
        return value if rate in _ROWS else self._broadcast(value, shape)

    def panel(self, weight: Node, shape: Shape, depth: int, start: str) -> str:
        """`depth` rows of each matrix `[groups, k, n]` of a weight, with zeros beyond its edges."""
        (groups, k, n), let = shape, self.source.let
        # A weight has no rows, so its first axis takes their place.
        first, *rest = part = (*tiles.squeezed(groups), depth, n)
        axes = [along(f"tl.arange(0, {tiles.rounded(first)})", -1, tuple(rest))]
        axes += [tiles.counter(axis, tuple(rest)) for axis in range(len(rest))]
        axes[-2] = let(f"{start} + {axes[-2]}")
        extents = (*tiles.squeezed(groups), k, n)
        index = " + ".join(f"{a} * {s}" for a, s in zip(axes, row_major(extents), strict=True))
        edges = zip(axes, extents, part, strict=True)
        inside = [f"{axis} < {extent}" for axis, extent, p in edges if extent % tiles.rounded(p)]
        mask = f", {all_of(inside)}, 0" if inside else ""
        return let(f"tl.load({self.pointers[weight]} + {let(index)}{mask})")

    def store(self, pointer: str, rate: Rate, size: int, tile: Tile) -> None:
        shape = tile.shape
        index = affine(shape, row_major(shape))
        address, mask = self._access(pointer, rate, size, index, shape, in_bounds(shape))
        self.source.line(f"tl.store({address}, {tile.name}, {mask})")

    def reshape(self, tile: Tile, shape: Shape) -> str:
        """Axes of extent 1 are added by subscript. If `tl.reshape` makes one, and it is then
        broadcast, Triton may give every thread a copy of the whole axis."""
        value, core = tile.name, tiles.squeezed(*shape)
        if dims(tile.shape) == dims(shape):
            return value
        if dims(tile.shape) != dims(core):
            value = self.source.let(f"tl.reshape({value}, {dims(core)})")
        subscripts = ", ".join("None" if extent == 1 else ":" for extent in shape)
        return value if core == shape else self.source.let(f"{value}[:, {subscripts}]")

    def _window(self, node: Node) -> tuple[Node, Layout]:
        return (node, Layout.of([node.size])) if node in self.pointers else node.window

    def _broadcast(self, value: str, shape: Shape) -> str:
        return self.source.let(f"tl.broadcast_to({value}, {dims(shape)})")

    def _access(
        self, pointer: str, rate: Rate, size: int, index: str, shape: Shape, when: Sequence[str]
    ) -> tuple[str, str]:
        if rate in _ROWS:
            row, is_there = _ROWS[rate]
            pointer += f" + {along(row, -1, shape)} * {size}"
            when = [along(is_there, -1, shape), *when]
        mask = self.source.let(all_of(when)) if when else ""
        return f"{pointer} + {self.source.let(index)}", mask

    def _gather(self, tile: Tile, lane: str, shape: Shape) -> str:
        """A gather on one flat axis goes through shared memory. With more axes Triton would shuffle
        within a warp, at a cost that is the product of the two widths."""
        let, width = self.source.let, tiles.lanes(tile.shape)
        lane = self._broadcast(
            f"{along('tl.arange(0, ROWS)', -1, shape)} * {width} + {lane}", shape
        )
        lanes = let(f"tl.reshape({lane}, [ROWS * {tiles.lanes(shape)}])")
        flat = let(f"tl.reshape({tile.name}, [ROWS * {width}])")
        core = tiles.squeezed(*shape)
        taken = let(f"tl.reshape(tl.gather({flat}, {lanes}, 0), {dims(core)})")
        return self.reshape(Tile(taken, core), shape)
