"""Moving rows between sequences that lie end to end and groups of them that lie side by side.

A group has `LANES` sequences, longest first. Element `i` of its sequence `lane` is element
`i * LANES + lane` of the group. Past its own end, a lane holds what the first lane does.
"""

from __future__ import annotations

from collections.abc import Sequence

from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, Function, Module, Type, Value
from unpadded.backends.cpu.codegen.shuffles import STRIP_BYTES, gathered, transposed

LANES = 16
_PARALLEL_ELEMENTS = 2**11  # of one lane
# The flat and the grouped array, the elements of a row, and the number of groups. Then the first
# row of each group, and the first row and the length of each sequence.
PARAMETERS = (POINTER, POINTER, INT, INT, POINTER, POINTER, POINTER)


def emit_interleave(module: Module, itemsize: int, is_inwards: bool) -> str:
    name = f"{'' if is_inwards else 'de'}interleave_{itemsize}"
    groups = _emit_groups(module.function(f"{name}_groups", *RANGE_BODY), itemsize, is_inwards)
    f = module.function(name, *PARAMETERS)
    _, _, width, count, offsets, *_ = f.args
    f.in_parallel(groups, offsets[count], _PARALLEL_ELEMENTS / width + 1, f.record(f.args))
    return name


def _emit_groups(f: Function, itemsize: int, is_inwards: bool) -> Function:
    """Those that start within a range of rows."""
    first, last, record = f.args
    flat, grouped, width, count, offsets, starts, lengths = f.unpack(record, PARAMETERS)
    element, line = Type(f"i{8 * itemsize}"), LANES * itemsize
    spare = f.stack(line)
    with f.loop(count) as group, f.when((offsets[group] >= first) & (offsets[group] < last)):
        lines = grouped + offsets[group] * width * line

        def run(lane: Value | int) -> tuple[Value, Value]:
            at = group * LANES + lane
            return flat + starts[at] * width * itemsize, lengths[at] * width

        # A few lanes at a time are transposed in registers, and what is left of each one by one.
        (longest, most), block = run(0), STRIP_BYTES // itemsize
        with f.loop(most & -LANES, step=LANES) as at, f.loop(LANES, step=block) as lane:
            instead = longest + at * itemsize if is_inwards else spare
            runs = [run(lane + ahead) for ahead in range(block)]
            apart = [(at < n & -LANES).select(start + at * itemsize, instead) for start, n in runs]
            _turn(apart, lines + at * line + lane * itemsize, element, is_inwards)
        if is_inwards:
            with f.loop(most, start=most & -LANES) as at:
                (lines + at * line).store((longest + at * itemsize).load(element).splat(LANES))
        with f.loop(LANES) as lane:
            start, n = run(lane)
            with f.loop(n, start=n & -LANES) as at:
                ends = start + at * itemsize, lines + at * line + lane * itemsize
                source, target = ends if is_inwards else ends[::-1]
                target.store(source.load(element))
    return f


def _turn(apart: Sequence[Value], lines: Value, element: Type, is_inwards: bool) -> None:
    """Between `LANES` elements at each address `apart`, and a strip of each of as many lines."""
    block, line = len(apart), LANES * element.bits // 8
    strips = [lines + row * line for row in range(LANES)]
    if is_inwards:
        vectors = transposed([address.load(element.times(LANES)) for address in apart])
        for row, strip in enumerate(strips):
            first = row - row % block
            strip.store(vectors[row % block].shuffle(0, range(first, first + block)))
    else:
        vectors = gathered([strip.load(element.times(block)) for strip in strips])
        for address, vector in zip(apart, vectors, strict=True):
            address.store(vector)
