"""Random numbers as a pure function of a seed for each token.

Nothing has to be stored for the backward pass, and every recomputation gets the same numbers.
"""

from __future__ import annotations

import torch
from torch import Tensor

from unpadded.compiler.ir import Layout, Node, Rate, build

SEED = build.placeholder("seed", 2, torch.int32, Rate.TOKEN)
_GOLDEN = 0x9E3779B9


def draw_seeds(tokens: int, device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31, (tokens, 2), dtype=torch.int32, device=device)


def uniform(first: int, size: int, dtype: torch.dtype, positions: Node | None) -> Node:
    """A token's random numbers from number `first` on, strictly between 0 and 1.

    They take up `2 * size` numbers. With `positions`, each position of a ragged axis has its own.
    """
    low, high = (build.columns(SEED, 1, at, at + 1) for at in range(2))
    if positions:
        offset = _apply("mul", build.cast(positions, torch.int32), _GOLDEN)
        high = _mix(build.apply("add", high, offset))
    low, high = (build.view(key, Layout.of([size], [0])) for key in (low, high))

    def fraction(start: int, bits: int) -> Node:
        counters = build.literal(torch.arange(start, start + size, dtype=torch.int32))
        word = _mix(build.apply("bitwise_xor", _mix(build.apply("add", counters, low)), high))
        return _apply(
            "mul", build.cast(_apply("bitwise_and", word, 2**bits - 1), dtype), 2.0**-bits
        )

    if dtype is torch.float32:
        return _apply("add", fraction(first, 23), 2.0**-24)
    fine = _apply("mul", _apply("add", fraction(first + size, 26), 2.0**-27), 2.0**-26)
    return build.apply("add", fraction(first, 26), fine)


def _mix(word: Node) -> Node:
    """The finalizer of MurmurHash3: each bit of the result depends on every bit of `word`."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        shifted = _apply("bitwise_right_shift", word, shift)
        unsigned = _apply("bitwise_and", shifted, 2 ** (32 - shift) - 1)
        word = _apply("mul", build.apply("bitwise_xor", word, unsigned), factor)
    return word


def _apply(op: str, node: Node, number: float) -> Node:
    signed = number - 2**32 if number >= 2**31 else number
    return build.apply(op, node, build.constant(signed, node.size, node.dtype))
