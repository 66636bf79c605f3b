"""Memory that is used again from one call to the next.

Fresh memory from the system costs a page fault for every page, which can take as long as the
arithmetic that fills it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import weakref
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpadded._torch import empty_on_cpu

MAX_KEPT_BYTES = 256 * 2**20
_MAX_KEPT_BUFFERS = 16
_LEAST_LENT_BYTES = 2**17  # malloc itself keeps smaller blocks at hand
LEAST_HUGE_BYTES = 2**22  # from which NumPy, too, asks for huge pages
_ALIGNMENT = 64
_nbytes = attrgetter("nbytes")


class Buffer(NamedTuple):
    array: NDArray[np.uint8]
    address: int
    nbytes: int


# Only appended to and popped from, which is safe from any thread, and from a finalizer.
_spare: deque[Buffer] = deque(maxlen=_MAX_KEPT_BUFFERS)


def take(nbytes: int) -> Buffer:
    for _ in range(len(_spare)):
        try:
            buffer = _spare.pop()
        except IndexError:
            break
        if nbytes <= buffer.nbytes <= 4 * nbytes + 2**16:
            return buffer
        _spare.appendleft(buffer)
    # With room to spare, since the next batch may be a little larger. Untouched pages are free.
    array = np.empty(nbytes + nbytes // 4 + _ALIGNMENT, np.uint8)
    skipped = -array.ctypes.data % _ALIGNMENT
    return Buffer(array[skipped:], array.ctypes.data + skipped, len(array) - skipped)


def give_back(buffer: Buffer) -> None:
    if buffer.nbytes + sum(map(_nbytes, tuple(_spare))) > MAX_KEPT_BYTES:
        _spare.clear()
    if buffer.nbytes <= MAX_KEPT_BYTES:
        _spare.append(buffer)


def lend(nbytes: int) -> Tensor:
    """A tensor of bytes, whose memory is taken back when the last use of it is gone."""
    if nbytes < _LEAST_LENT_BYTES:
        return empty_on_cpu((nbytes,), (1,), torch.uint8)
    buffer = take(nbytes)
    lent = buffer.array[:nbytes]
    weakref.finalize(lent, give_back, buffer).atexit = False
    return torch.from_numpy(lent)


def advise_huge_pages(tensor: Tensor) -> None:
    """For a result, which is the caller's to keep. On Linux one fault then maps 2 MB of it."""
    if sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        nbytes = (tensor.nbytes - skipped) & -mmap.PAGESIZE
        pages = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(nbytes)
        _c_library().madvise(*pages, mmap.MADV_HUGEPAGE)  # a system without them says no


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
