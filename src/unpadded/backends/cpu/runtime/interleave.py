"""Moving rows between sequences that lie end to end and groups of them that lie side by side.

A group has `LANES` sequences, longest first. Element `i` of its sequence `lane` is element
`i * LANES + lane` of the group. Past its own end, a lane holds what the first lane does.
"""

from __future__ import annotations

from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, Function, Module, Type, Value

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

        # Square blocks are transposed in registers, and what is left of each lane one by one.
        runs = [run(lane) for lane in range(LANES)]
        longest, most = runs[0]
        with f.loop(most & -LANES, step=LANES) as at:
            instead = longest + at * itemsize if is_inwards else spare
            apart = [(at < n & -LANES).select(start + at * itemsize, instead) for start, n in runs]
            together = [lines + (at + row) * line for row in range(LANES)]
            sources, targets = (apart, together) if is_inwards else (together, apart)
            vectors = _transposed([source.load(element.times(LANES)) for source in sources])
            for target, vector in zip(targets, vectors, strict=True):
                target.store(vector)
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


def _transposed(vectors: list[Value]) -> list[Value]:
    half = LANES // 2
    zips = [[first + at + side for at in range(half) for side in (0, LANES)] for first in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [low.shuffle(high, picks) for low, high in pairs for picks in zips]
    return vectors
