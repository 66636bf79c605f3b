"""The matrix product that every kernel calls: `c = a @ b`, or `c += a @ b`.

The columns of `b` come in panels, two vectors wide. A tile of `c`, up to six rows by a few panels,
stays in registers while it is summed. Few rows get a wider tile, so that there are still enough
independent sums to keep the multipliers busy.

With narrow operands a term is a word of several numbers, as wide as one element of `c`. In int8,
the terms of a row of `a` have to be contiguous.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from unpadded.backends.cpu.codegen import (
    INT,
    INT32,
    POINTER,
    RANGE_BODY,
    Function,
    Module,
    Type,
    Value,
    Variable,
)
from unpadded.backends.cpu.codegen.elementwise import fold
from unpadded.backends.cpu.runtime.multiply_add import (
    MultiplyAdd,
    multiply_adds,
    sum_type,
    uses_pmaddubsw,
)
from unpadded.backends.cpu.runtime.team import share
from unpadded.backends.cpu.target import Target

TILE_ROWS = 6
PANEL_VECTORS = 2
_UNROLL = 4
_DEPTH = 512  # the most terms that are summed in one pass, so that a panel stays in the cache
_BAND_BLOCKS = 32  # of rows of `a`, which stay in the cache while all the panels go by
_SHARE_OF_WORK = 2**15  # multiply-adds that repay handing them to another thread


class Product(NamedTuple):
    """The arguments of `gemm`. Strides are in bytes.

    The columns of `c`, and those within a panel of `b`, are contiguous. The last panel of `b` is
    read in full, although only `n` columns count.
    """

    a: Value
    b: Value
    c: Value
    a_row: Value | int
    a_term: Value | int
    b_term: Value | int
    b_panel: Value | int
    c_row: Value | int
    m: Value | int
    k: Value | int
    n: Value | int
    accumulate: Value | int
    # Taking the panels in alternate directions finds the last ones still in the cache.
    is_descending: Value | int
    team: Value | int  # the address of the threads that share the columns, or 0

    def emit(self, f: Function, routine: str, element: Type) -> None:
        f.call(f"{routine}_{element}", f.record(self))


class Given:
    """A `Product`, as the function that is called sees it."""

    def __init__(self, f: Function, record: Value) -> None:
        fields = f.unpack(record, [POINTER] * 3 + [INT] * (len(Product._fields) - 3))
        self.a, self.b, self.c, self.a_row, self.a_term, self.b_term, self.b_panel = fields[:7]
        self.c_row, self.m, self.k, self.n, self.accumulate = fields[7:12]
        self.is_descending, self.team = fields[12:]


def panel_width(target: Target, itemsize: int) -> int:
    return PANEL_VECTORS * target.lanes(itemsize)


def _tile_panels(target: Target, element: Type) -> dict[int, int]:
    """For each height of a tile, as many panels as fit beside the operands in the registers."""
    # One row uses each vector of the weights once, and so needs no register to hold it.
    widths = {1: 6}
    if not uses_pmaddubsw(target, element):  # which works on each word of `a` first
        fitting = target.vector_registers * 3 // 4 // PANEL_VECTORS
        for rows in range(2, TILE_ROWS + 1):
            widths[rows] = max(panels for panels in (1, 2, 4) if rows * panels <= fitting)
    return widths


def emit_gemm(module: Module, element: Type) -> str:
    """`element` is the type of `a`."""
    width = panel_width(module.target, sum_type(element).bits // 8)
    return emit_shared(module, f"gemm_{element}", _emit_columns(module, element), width)


def emit_shared(module: Module, name: str, columns: Function, width: int) -> str:
    """A whole product, from a function that does a range of its strips of `width` columns."""
    f = module.function(name, POINTER)
    p = Given(f, f.args[0])
    strips = (p.n + (width - 1)) / width
    shares = (p.m.at_least(2) * p.k * p.n / _SHARE_OF_WORK).at_most(strips)
    with f.when(p.team.ne(0) & (shares > 1)):
        share(f, p.team.convert("inttoptr", POINTER), columns, strips, shares, f.args[0])
        f.leave()
    f.call(columns.name, 0, strips, f.args[0])
    return f.name


def _emit_columns(module: Module, element: Type) -> Function:
    """A range of panels, for all the rows."""
    widths = _tile_panels(module.target, element)
    shapes = [(rows, panels) for rows in widths for panels in range(1, widths[rows] + 1)]
    tiles = {shape: _emit_tiles(module, element, *shape) for shape in shapes}

    f = module.function(f"gemm_columns_{element}", *RANGE_BODY)
    first, last, record = f.args
    p = Given(f, record)
    # Blocks of rows differ in height by at most one, and strips of panels in width, since a small
    # tile at the edge would have too few sums.
    blocks = (p.m + (max(widths) - 1)) / max(widths)
    tall = (p.m + blocks - 1) / blocks
    tall_blocks = p.m - (tall - 1) * blocks
    wide = f.constant(1)
    for rows, width in widths.items():
        wide = tall.eq(rows).select(width, wide)
    strips = (last - first + wide - 1) / wide
    narrow = (last - first) / strips.at_least(1)
    wider_strips = last - first - narrow * strips
    passes = (p.k + (_DEPTH - 1)) / _DEPTH
    depth = (p.k + passes - 1) / passes  # whatever the rows, so that a row's sums are its own
    tall_rows, band = tall_blocks * tall, tall * _BAND_BLOCKS

    with (
        f.loop(p.k, step=depth) as term,
        f.loop(tall_rows, step=band) as top,
        f.loop(strips) as count,
    ):
        strip = p.is_descending.ne(0).select(strips - 1 - count, count)
        panel = first + strip * narrow + strip.at_most(wider_strips)
        panels = (strip < wider_strips).select(narrow + 1, narrow)
        terms = (p.k - term).at_most(depth)
        bottom = (top + band).at_most(tall_rows)
        with f.loop((bottom.eq(tall_rows) & (tall_rows < p.m)).select(2, 1)) as is_short:
            start, stop = is_short.eq(0).select(top, bottom), is_short.eq(0).select(bottom, p.m)
            for (rows, width), tile in tiles.items():
                with f.when(((tall - is_short) * 8 + panels).eq(rows * 8 + width)):
                    f.call(tile.name, record, start, stop, panel, term, terms)
    return f


def _emit_tiles(module: Module, element: Type, rows: int, panels: int) -> Function:
    """A column of tiles of one shape, from row `start` to row `stop`."""
    f = module.function(f"gemm_{rows}x{panels}_{element}", POINTER, *[INT] * 5)
    record, start, stop, panel, term, terms = f.args
    p, itemsize = Given(f, record), sum_type(element).bits // 8
    vector = sum_type(element).times(f.target.lanes(itemsize))
    nbytes, count = vector.lanes * itemsize, panels * PANEL_VECTORS
    column = panel * (PANEL_VECTORS * vector.lanes)
    b = p.b + panel * p.b_panel + term * p.b_term
    b_vectors = [
        b + p.b_panel * (v // PANEL_VECTORS) + v % PANEL_VECTORS * nbytes for v in range(count)
    ]
    accumulates = (p.accumulate | term).ne(0)
    # LLVM regroups additions of integers across terms, and then runs out of registers.
    unroll = 1 if uses_pmaddubsw(f.target, element) else _UNROLL

    with f.loop(stop, start=start, step=rows) as row:
        # Frozen, or LLVM would derive each row's address from the last at every term.
        a_rows = [(p.a + (row + r) * p.a_row + term * p.a_term).frozen() for r in range(rows)]
        c_rows = [p.c + (row + r) * p.c_row + column * itemsize for r in range(rows)]
        for c_row in c_rows:
            for offset in range(0, count * nbytes, 64):
                (c_row + offset).prefetch(for_writing=True)
        origins = [_origin(f, element, a_row, terms, vector) for a_row in a_rows]
        sums = [[f.variable(origin) for _ in b_vectors] for origin in origins]
        add_term = partial(_add_term, multiply_adds(f.target, element), sums)
        # The two usual layouts have loops of their own, in which most offsets are constants.
        line = PANEL_VECTORS * nbytes
        unrolled = (p.a_term.eq(itemsize) & p.b_term.eq(line)).select(terms & -unroll, 0)
        with f.loop(unrolled, step=unroll) as k:
            for ahead in range(unroll):
                left = [a_row + k * itemsize + ahead * itemsize for a_row in a_rows]
                add_term(left, [b + k * line + ahead * line for b in b_vectors])
        side_by_side = p.a_row.eq(itemsize).select(terms, unrolled)
        with f.loop(side_by_side, start=unrolled) as k:
            left = [a_rows[0] + k * p.a_term + r * itemsize for r in range(rows)]
            add_term(left, [b + k * p.b_term for b in b_vectors])
        with f.loop(terms, start=side_by_side) as k:
            left = [a_row + k * p.a_term for a_row in a_rows]
            add_term(left, [b + k * p.b_term for b in b_vectors])

        results = [
            (c_row + v * nbytes, total)
            for c_row, row_sums in zip(c_rows, sums, strict=True)
            for v, total in enumerate(row_sums)
        ]
        remaining = p.n - column
        with f.when(remaining >= count * vector.lanes):
            with f.when(accumulates):
                for address, total in results:
                    total.value += address.load(vector)
            for address, total in results:
                address.store(total.value)
        with f.when(remaining < count * vector.lanes):
            spilled = f.stack(rows * count * nbytes)
            for position, (_, total) in enumerate(results):
                (spilled + position * nbytes).store(total.value)
            with f.loop(rows) as r, f.loop(remaining, step=vector.lanes) as at:
                value = (spilled + r * (count * nbytes) + at * itemsize).load(vector)
                address = c_rows[0] + r * p.c_row + at * itemsize
                _store_some(f, address, value, remaining - at, accumulates)
    return f


def _origin(f: Function, element: Type, a_row: Value, terms: Value, vector: Type) -> Value:
    """What a row's sums start from, so that they would end at zero if `b` were zero."""
    zeros = f.constant(0, vector)
    if not uses_pmaddubsw(f.target, element):
        return zeros
    (multiply_add,), excess = multiply_adds(f.target, element), f.variable(zeros)
    with f.loop(terms, step=vector.lanes) as term:
        words = _load_some(a_row + term * 4, vector, f.first_lanes(terms - term, vector.lanes))
        excess.value = multiply_add(words, zeros, excess.value)
    return -fold(Value.__add__, excess.value, 0).splat(vector.lanes)


def _add_term(
    rounds: Sequence[MultiplyAdd], sums: list[list[Variable]], left: list[Value], right: list[Value]
) -> None:
    """Adds the outer product of the numbers at `left` and the vectors at `right`."""
    type = sums[0][0].type
    # The shorter side waits in registers while the longer goes by.
    places = product(range(len(left)), range(len(right)))
    order = sorted(places, key=itemgetter(len(left) < len(right)))
    for multiply_add in rounds:
        left[0].body.barrier()
        number = cache(lambda row: left[row].load(type.times(1)).splat(type.lanes))
        vector = cache(lambda column: right[column].load(type))
        for row, column in order:
            total = sums[row][column]
            total.value = multiply_add(number(row), vector(column), total.value)


def _load_some(address: Value, type: Type, mask: Value) -> Value:
    """The other lanes are zero."""
    f, name = address.body, f"llvm.masked.load.{type.suffix}.p0"
    return f.call(name, address, f.constant(1, INT32), mask, f.constant(0, type), returns=type)


def _store_some(
    f: Function, address: Value, value: Value, lanes: Value, accumulates: Value
) -> None:
    """Stores, or adds, only the first `lanes` of a vector."""
    type = value.type
    mask = f.first_lanes(lanes, type.lanes)
    old = _load_some(address, type, accumulates.select(mask, f.constant(0, mask.type)))
    f.call(f"llvm.masked.store.{type.suffix}.p0", value + old, address, f.constant(1, INT32), mask)
