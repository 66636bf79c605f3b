"""Seeing through Arrow's types to the lists and numbers that they store."""

from math import prod
from typing import Any

import numpy as np


def import_pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(
            "Converting to or from Arrow needs pyarrow: pip install pyarrow"
        ) from error
    return pyarrow


def list_size(kind: Any) -> int | None:
    """The size of a fixed-size list, -1 for any other list, and `None` for what is no list."""
    pa = import_pyarrow()
    if isinstance(kind, pa.FixedSizeListType):
        return int(kind.list_size)
    ragged = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
    return -1 if isinstance(kind, ragged) and not pa.types.is_map(kind) else None


def unwrapped(array: Any) -> Any:
    """The same values, without an encoding or an extension type around them."""
    pa, kind = import_pyarrow(), array.type
    if pa.types.is_dictionary(kind):
        return unwrapped(array.dictionary_decode())
    if pa.types.is_run_end_encoded(kind):
        from pyarrow import compute

        return unwrapped(compute.run_end_decode(array))
    if not isinstance(kind, pa.BaseExtensionType):
        return array
    storage, shape = array.storage, getattr(kind, "shape", None)
    if kind.extension_name == "arrow.bool8":
        return storage.cast(pa.bool_())
    if storage.null_count or shape is None:
        return unwrapped(storage)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors_as_lists(storage, shape, kind.permutation)
    return storage.cast(_with_sizes(storage.type, shape))  # as Hugging Face's `Array2D` needs


def as_fixed_size_lists(numbers: Any, shape: list[int]) -> Any:
    """Flat numbers as an array of `shape`, with a fixed-size list for each axis after the first."""
    pa = import_pyarrow()
    for axis in reversed(range(1, len(shape))):
        kind = pa.list_(numbers.type, shape[axis])
        numbers = pa.Array.from_buffers(kind, prod(shape[:axis]), [None], children=[numbers])
    return numbers


def _tensors_as_lists(storage: Any, shape: list[int], permutation: list[int] | None) -> Any:
    numbers, sizes = storage.flatten(), [len(storage), *shape]
    if permutation:
        places = np.arange(len(numbers)).reshape(sizes).transpose(0, *np.add(permutation, 1))
        numbers, sizes = numbers.take(places.ravel()), list(places.shape)
    return as_fixed_size_lists(numbers, sizes)


def _with_sizes(kind: Any, shape: list[int | None]) -> Any:
    if not shape or list_size(kind) is None:
        return kind
    pa, inner = import_pyarrow(), _with_sizes(kind.value_type, shape[1:])
    return pa.large_list(inner) if shape[0] is None else pa.list_(inner, shape[0])
