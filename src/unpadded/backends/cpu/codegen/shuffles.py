"""Transposing in registers. Shuffles stay within a *strip* of 128 bits, where they are cheap."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from unpadded.backends.cpu.codegen.values import Value

STRIP_BYTES = 16


def transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """There is a vector for each lane of a strip, so their strips form squares. Each is turned."""
    block, lanes = len(vectors), vectors[0].type.lanes
    halves = [
        [
            start + half + at + side
            for start in range(0, lanes, block)
            for at in range(block // 2)
            for side in (0, lanes)
        ]
        for half in (0, block // 2)
    ]
    for _ in range(block.bit_length() - 1):
        pairs = zip(vectors[: block // 2], vectors[block // 2 :], strict=True)
        vectors = [low.shuffle(high, picks) for low, high in pairs for picks in halves]
    return vectors


def gathered(strips: Sequence[Value]) -> Sequence[Value]:
    """Vector `t` of the result has lane `t` of every strip."""
    block = strips[0].type.lanes
    return transposed([joined(strips[first::block]) for first in range(block)])


def joined(vectors: Sequence[Value]) -> Value:
    """Vectors of one type, end to end."""
    lanes = len(vectors) * vectors[0].type.lanes
    while len(vectors) > 1:
        pairs = zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[0])
        vectors = [low.shuffle(high, range(min(2 * low.type.lanes, lanes))) for low, high in pairs]
    return vectors[0]


def split(vector: Value, count: int) -> list[Value]:
    """The inverse of `joined`."""
    if count == 1:
        return [vector]
    lanes = vector.type.lanes // count
    return [vector.shuffle(0, range(at * lanes, (at + 1) * lanes)) for at in range(count)]
