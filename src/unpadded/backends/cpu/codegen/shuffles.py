"""Transposing in registers. Shuffles stay within a *strip* of 128 bits, where they are cheap."""

from __future__ import annotations

from collections.abc import Sequence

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
    return transposed([_joined(strips[first::block]) for first in range(block)])


def _joined(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    left, right = _joined(vectors[: len(vectors) // 2]), _joined(vectors[len(vectors) // 2 :])
    return left.shuffle(right, range(2 * left.type.lanes))
