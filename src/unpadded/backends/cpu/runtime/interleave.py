"""Moving rows between sequences that lie end to end and groups of them that lie side by side.

A group has `LANES` sequences, longest first. Element `i` of its sequence `lane` is element
`i * LANES + lane` of the group. Past its own end, a lane holds what the first lane does.
"""

from __future__ import annotations

from collections.abc import Sequence

from unpadded.backends.cpu.codegen import INT, POINTER, Module, Type, Value
from unpadded.backends.cpu.codegen.shuffles import STRIP_BYTES, gathered, transposed
from unpadded.backends.cpu.plan.lanes import LANES


def interleave_name(itemsize: int, is_inwards: bool) -> str:
    return f"{'' if is_inwards else 'de'}interleave_{itemsize}"


def emit_interleave(module: Module, itemsize: int, is_inwards: bool) -> str:
    """It takes the flat and the grouped array, the elements of a row, and then two arrays: the
    first row of each lane's sequence, and its length."""
    name = interleave_name(itemsize, is_inwards)
    f = module.function(name, POINTER, POINTER, INT, POINTER, POINTER)
    flat, lines, width, starts, lengths = f.args
    element, line = Type(f"i{8 * itemsize}"), LANES * itemsize

    def run(lane: Value | int) -> tuple[Value, Value]:
        return flat + starts[lane] * width * itemsize, lengths[lane] * width

    # A few lanes at a time are transposed in registers: in long pieces as far as they all reach,
    # and then in squares. What is left of each goes one by one.
    (longest, most), block, spare = run(0), STRIP_BYTES // itemsize, f.stack(STRIP_BYTES)
    with f.loop(LANES, step=block) as lane:
        runs, strips = [run(lane + ahead) for ahead in range(block)], lines + lane * itemsize
        with f.loop(shared := runs[-1][1] & -LANES, step=LANES) as at:
            apart = [start + at * itemsize for start, _ in runs]
            _turn(apart, strips + at * line, element.times(LANES), is_inwards)
        with f.loop(most & -block, start=shared, step=block) as at:
            instead = longest + at * itemsize if is_inwards else spare
            apart = [(at < n & -block).select(start + at * itemsize, instead) for start, n in runs]
            _turn(apart, strips + at * line, element.times(block), is_inwards)
    if is_inwards:
        with f.loop(most, start=most & -block) as at:
            (lines + at * line).store((longest + at * itemsize).load(element).splat(LANES))
    is_done = lengths[LANES - 1].eq(lengths[0]) & (most & (block - 1)).eq(0)
    with f.when(~is_done), f.loop(LANES) as lane:
        start, n = run(lane)
        with f.loop(n, start=n & -block) as at:
            ends = start + at * itemsize, lines + at * line + lane * itemsize
            source, target = ends if is_inwards else ends[::-1]
            target.store(source.load(element))
    return name


def _turn(apart: Sequence[Value], lines: Value, piece: Type, is_inwards: bool) -> None:
    """Between a `piece` at each address `apart`, and a strip of a line for each of its elements."""
    block, line = len(apart), LANES * piece.bits // 8
    strips = [lines + row * line for row in range(piece.lanes)]
    if is_inwards:
        vectors = transposed([address.load(piece) for address in apart])
        for row, strip in enumerate(strips):
            first = row - row % block
            strip.store(vectors[row % block].shuffle(0, range(first, first + block)))
    else:
        vectors = gathered([strip.load(piece.times(block)) for strip in strips])
        for address, vector in zip(apart, vectors, strict=True):
            address.store(vector)
