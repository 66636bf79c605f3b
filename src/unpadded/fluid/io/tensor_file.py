"""Paddle's binary record of one tensor. It is little-endian:

    uint32 0, uint64 levels, for each level a uint64 size and so many bytes of offsets,
    uint32 0, int32 size, a protobuf description of that size, the values in row-major order.

The description holds the dtype as field 1, and each size as field 2.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpadded.fluid.dtypes import CODES

_DTYPES = {code: np.dtype(name).newbyteorder("<") for name, code in CODES.items()}
_DTYPE_FIELD, _SIZE_FIELD = 0x08, 0x10
MOST_AXES = 32


class Record(NamedTuple):
    array: NDArray[Any]
    lod: tuple[NDArray[np.int64], ...] = ()


def encode(record: Record) -> Iterator[bytes]:
    array = record.array
    yield struct.pack("<IQ", 0, len(record.lod))
    for offsets in record.lod:
        yield struct.pack("<Q", 8 * len(offsets)) + offsets.astype("<u8").tobytes()
    code = CODES[array.dtype.name]
    numbers = [_DTYPE_FIELD, code, *(n for size in array.shape for n in (_SIZE_FIELD, size))]
    description = b"".join(map(_varint, numbers))
    yield struct.pack("<Ii", 0, len(description)) + description
    yield array.astype(_DTYPES[code], copy=False).tobytes()


class Reader:
    """Reads records one after another, as views of `data`: no declared size allocates anything."""

    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def record(self) -> Record:
        self._version()
        levels = self._number("<Q")
        lod = tuple(np.frombuffer(self._take(self._number("<Q")), "<i8") for _ in range(levels))
        self._version()
        dtype, shape = _read_description(self._take(self._number("<i")))
        values = self._take(math.prod(shape) * dtype.itemsize)
        return Record(np.frombuffer(values, dtype).reshape(shape), lod)

    def finish(self) -> None:
        if self._rest:
            raise ValueError(f"{len(self._rest)} bytes are left over after the last variable")

    def _version(self) -> None:
        if version := self._number("<I"):
            raise ValueError(f"a record has version {version}, and only version 0 exists")

    def _number(self, layout: str) -> int:
        return int(struct.unpack(layout, self._take(struct.calcsize(layout)))[0])

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ValueError(
                f"it is cut short: {size} bytes are due and {len(self._rest)} are left"
            )
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def _read_description(data: memoryview) -> tuple[np.dtype[Any], list[int]]:
    if len(data) > 11 * (MOST_AXES + 1):
        raise ValueError(f"a tensor's description is {len(data)} bytes long")
    numbers, number, shift = [], 0, 0
    for byte in data:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    fields, values = numbers[::2], numbers[1::2]
    if shift or not values or fields != [_DTYPE_FIELD] + [_SIZE_FIELD] * (len(values) - 1):
        raise ValueError("a tensor's description is not a dtype followed by sizes")
    if values[0] not in _DTYPES:
        raise ValueError(f"a tensor has the unknown dtype code {values[0]}")
    return _DTYPES[values[0]], values[1:]


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
