"""How much of a multiprocessor the persistent kernel may take, and the sizes that follow.

They suit an H100, which gives a program 256 KiB of registers and 227 KiB of shared memory.
They were chosen by the registers and shared memory of compiled kernels, and not by timing any.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from unpadded.backends.triton.tiles import Shape, lanes, rounded
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.refusal import Refusal

_KIB = 1024
_MOST_ROWS = 8  # programs are the only parallelism between multiprocessors, so blocks are small
_TILE_BYTES, _MOST_TILE_BYTES = 16 * _KIB, 64 * _KIB
_MOST_CARRIED_BYTES = 128 * _KIB
_PANEL_BYTES, _MOST_PANEL_BYTES = 16 * _KIB, 128 * _KIB
# Every program reads all of a weight at each step, where cuBLAS shares it out. This is that of the
# widest LSTM whose forward loop fits, so that its two passes change form together.
_MOST_WEIGHT_BYTES = 4096 * _KIB
_LEAST_DOT_DEPTH, _MOST_DOT_DEPTH = 16, 32
_FOLD_LANES = 4096
# A smaller matrix would leave most of the smallest `tl.dot` empty, and not repay a call of cuBLAS.
_SHALLOWEST_DOT, _NARROWEST_DOT = 8, 9


class Launch(NamedTuple):
    rows: int  # the sequences that one program owns
    warps: int
    stages: int  # how many panels of a weight are in flight


def is_matrix_product(node: Node) -> bool:
    """Whether a contraction is with a weight, and too large to be just multiplied and summed."""
    _, _, k, n = node.contraction
    is_weight = node.args[1].rate <= Rate.WEIGHT and node.args[1].kind != "constant"
    is_large = k >= _SHALLOWEST_DOT and n >= _NARROWEST_DOT
    return node.dtype.is_floating_point and is_weight and is_large


def dot_depth(k: int, columns: Shape, dtype: torch.dtype) -> int:
    """How many of a weight's `k` rows go into one `tl.dot`."""
    fitting = _PANEL_BYTES // (lanes(columns) * dtype.itemsize)
    return max(_LEAST_DOT_DEPTH, min(fitting, rounded(k), _MOST_DOT_DEPTH))


def fold_depth(terms: int, shape: Shape) -> int:
    """How many of the `terms` of a result of `shape` are held at once."""
    return max(1, min(rounded(terms), _FOLD_LANES // lanes(shape)))


def choose_launch(
    widest_bytes: int, carried_bytes: int, panel_bytes: int, weight_bytes: int
) -> Launch:
    """From one row's widest tile, what it keeps between steps, and the largest panel and weight."""
    for what, needed, most in [
        ("its state takes", carried_bytes, _MOST_CARRIED_BYTES),
        ("one of its values takes", widest_bytes, _MOST_TILE_BYTES),
        (f"{_LEAST_DOT_DEPTH} rows of one of its weights take", panel_bytes, _MOST_PANEL_BYTES),
        ("one of its weights takes", weight_bytes, _MOST_WEIGHT_BYTES),
    ]:
        if needed > most:
            sizes = f"{needed // _KIB:,} KiB, and the limit is {most // _KIB:,} KiB"
            raise Refusal(f"is too wide for one kernel: {what} {sizes}")
    row_bytes = rounded(max(widest_bytes, carried_bytes // 2))
    rows = max(1, min(_MOST_ROWS, _TILE_BYTES // row_bytes))
    warps = 8 if rows * row_bytes > _TILE_BYTES // 4 else 4
    return Launch(rows, warps, 3 if panel_bytes <= _MOST_PANEL_BYTES // 4 else 1)
