"""Token ids are often stored as uint16, which few of torch's kernels take."""

import pytest
import torch

import unpadded as up
from unpadded import Ragged

MOVES = {
    "slice": lambda r: r[:, 1:],
    "rows": lambda r: r[[2, 0]],
    "mask": lambda r: r[r.long() % 2 == 0],
    "flip": lambda r: r.flip(1),
    "last": lambda r: r[[0, 2]].last(),
    "default": lambda r: r.first(default=7),
    "chunks": lambda r: r.chunks(2)[1],
    "cat": lambda r: torch.cat([r, r], 1),
    "padded": lambda r: Ragged.from_padded(r.to_padded(), r.lengths),
    "masked": lambda r: Ragged.from_mask(r.to_padded(), r.mask()),
    "packed": lambda r: Ragged.from_packed(r[[0, 2]].to_packed()),
    "scan": lambda r: up.scan(lambda x, h: (x.long() + 1, h), r, None, backend="eager")[0],
}


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
@pytest.mark.parametrize("move", MOVES)
def test_unsigned_tokens_move_as_signed_ones_do(move, dtype):
    ids = Ragged.from_list([[1, 40_000, 2], [], [65_535, 4]])
    found = MOVES[move](ids.to(dtype))
    assert found.dtype == (torch.int64 if move == "scan" else dtype)
    assert found.tolist() == MOVES[move](ids).tolist()
