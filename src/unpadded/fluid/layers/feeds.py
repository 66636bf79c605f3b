"""The readers that older programs build as layers."""

from __future__ import annotations

from collections.abc import Sequence

from unpadded.fluid import unique_name
from unpadded.fluid.dtypes import DType
from unpadded.fluid.layers.inputs import data
from unpadded.fluid.reader import DataLoader
from unpadded.fluid.variable import Variable


def py_reader(
    capacity: int,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[DType],
    lod_levels: Sequence[int] | None = None,
    name: str | None = None,
    use_double_buffer: bool = True,
) -> DataLoader:
    fields = zip(shapes, dtypes, lod_levels or [0] * len(shapes), strict=True)
    return create_py_reader_by_data(
        capacity,
        [
            data(unique_name.generate(name or "read_file"), shape, False, dtype, levels)
            for shape, dtype, levels in fields
        ],
    )


def create_py_reader_by_data(
    capacity: int,
    feed_list: Sequence[Variable],
    name: str | None = None,
    use_double_buffer: bool = True,
) -> DataLoader:
    return DataLoader(feed_list, iterable=False)


def read_file(reader: DataLoader) -> Variable | list[Variable]:
    return reader.feed_list[0] if len(reader.feed_list) == 1 else list(reader.feed_list)


def double_buffer(reader: DataLoader, place: object = None, name: str | None = None) -> DataLoader:
    return reader
