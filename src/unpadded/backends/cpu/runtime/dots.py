"""`c = a @ b` for a few rows, with `b` read where it lies, column by column.

That is how `F.linear` keeps its weight. Summing across a vector's lanes makes this slower than
`gemm`, but packing a weight for `gemm` takes as long as tens of rows do.
"""

from __future__ import annotations

from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, Function, Module, Type, Value
from unpadded.backends.cpu.codegen.elementwise import fold_each
from unpadded.backends.cpu.runtime.gemm import Given, emit_shared
from unpadded.backends.cpu.target import Target

COLUMNS = 4  # of a tile, and the fewest that `b` may have
_TILE_ROWS = 3


def least_depth(target: Target, itemsize: int) -> int:
    """The fewest terms that a product may have: one vector of them."""
    return max(target.lanes(itemsize), COLUMNS)


def emit_dots(module: Module, element: Type) -> str:
    """It takes a `Product` whose terms are contiguous, and whose panels are one column wide."""
    tiles = [_emit_tiles(module, element, rows) for rows in range(1, _TILE_ROWS + 1)]
    f = module.function(f"dots_columns_{element}", *RANGE_BODY)
    first, last, record = f.args
    m = Given(f, record).m
    whole = m - m % _TILE_ROWS
    with f.when(whole > 0):
        f.call(tiles[-1].name, record, first, last, 0, whole)
    for rows, tile in enumerate(tiles[:-1], 1):
        with f.when((m - whole).eq(rows)):
            f.call(tile.name, record, first, last, whole, m)
    return emit_shared(module, f"dots_{element}", f, COLUMNS)


def _emit_tiles(module: Module, element: Type, rows: int) -> Function:
    """The tiles of the strips from `first` to `last`, and of the rows from `start` to `stop`."""
    f = module.function(f"dots_{rows}_{element}", POINTER, *[INT] * 4)
    record, first, last, start, stop = f.args
    p, itemsize = Given(f, record), element.bits // 8
    vector = element.times(least_depth(f.target, itemsize))
    rest = p.k % vector.lanes

    with f.loop(last - first) as count, f.loop(stop, start=start, step=rows) as row:
        strip = p.is_descending.ne(0).select(last - 1 - count, first + count)
        column = (strip * COLUMNS).at_most(p.n - COLUMNS)  # the last strip may overlap another
        b_columns = [(p.b + (column + at) * p.b_panel).frozen() for at in range(COLUMNS)]
        a_rows = [(p.a + (row + at) * p.a_row).frozen() for at in range(rows)]
        sums = [[f.variable(f.constant(0, vector)) for _ in b_columns] for _ in a_rows]

        def add_terms(term: Value, is_new: Value | None = None) -> None:
            def load(line: Value) -> Value:
                terms = (line + term * itemsize).load(vector)
                return is_new.select(terms, 0) if is_new else terms

            lefts = [load(a_row) for a_row in a_rows]
            for at, b_column in enumerate(b_columns):
                right = load(b_column)
                for left, row_sums in zip(lefts, sums, strict=True):
                    row_sums[at].value = left.fma(right, row_sums[at].value)

        with f.loop(p.k - rest, step=vector.lanes) as term:
            add_terms(term)
        with f.when(rest > 0):  # the last vector overlaps the one before, to stay inside `b`
            add_terms(p.k - vector.lanes, ~f.first_lanes(vector.lanes - rest, vector.lanes))
        for at, row_sums in enumerate(sums):
            address = p.c + (row + at) * p.c_row + column * itemsize
            address.store(fold_each(Value.__add__, [total.value for total in row_sums], 0))
    return f
