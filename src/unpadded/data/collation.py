"""Turning a list of samples into one batch of `Ragged`s."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from unpadded.data.cells import read_cells, read_samples
from unpadded.ragged import Ragged
from unpadded.ragged.columns import NUMERIC, cast_for, is_a, is_missing

_ARROW = ("Scalar", "Array", "ChunkedArray")  # whose strings are no use until they are converted
_LISTS = (list, range)
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)


def collate(samples: Sequence[Any]) -> Any:
    """Batches samples without padding: `DataLoader(dataset, collate_fn=collate)`.

    >>> batch = collate([{"words": [7, 8], "label": 1}, {"words": [9], "label": 0}])
    >>> batch["words"].tolist(), batch["label"]
    ([[7, 8], [9]], tensor([1, 0]))

    | In each sample               | In the batch                                       |
    |------------------------------|----------------------------------------------------|
    | tuple, namedtuple or dict    | the same fields, each collated                     |
    | list, tensor, array, Ragged  | a `Ragged`, even if the lengths happen to be equal |
    | list of tuples or dicts      | the same fields, each a `Ragged`                   |
    | number, or tensor of no axes | a `[batch]` tensor                                 |
    | anything else, such as a str | a list, as it was                                  |

    A pandas, polars or Arrow column counts as an array or a list, and a table as a dict of columns.
    Times become int64 counts of their own unit. `samples` may itself be a table of them.

    Empty lists say nothing of their content. If a field is empty in every sample, it gets one level
    and torch's default dtype, which `embedding` and `cross_entropy` then accept as ids.
    """
    given, samples = samples, read_samples(samples)
    if not isinstance(samples, (list, tuple)):
        raise TypeError(
            f"collate takes a list of samples, not {type(given).__name__}. "
            "Give the DataLoader a batch_size or a batch_sampler."
        )
    if not samples:
        raise ValueError("collate needs at least one sample, to learn the fields of the batch.")
    return _collate(list(samples), "")


def _collate(values: list[Any], field: str) -> Any:
    """`values` holds what each sample has at `field`, which is spelled as in `['words'][0]`."""
    given, values = values, read_cells(values)
    first = next(_leaves(values), None)
    if isinstance(first, Mapping):
        return {key: _collate_field(values, key, first, field) for key in first}
    if isinstance(first, tuple):
        parts = [_collate_field(values, at, first, field) for at in range(len(first))]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if not any(map(_is_numeric, _leaves(values))) and _is_text_or_other(values):
        return values if any(is_a(cell, "pyarrow", *_ARROW) for cell in given) else given
    are_numbers = all(map(_is_number, values))
    try:
        if are_numbers:
            return Ragged.from_list([values]).flat_values
        return Ragged.from_list(values)
    except (TypeError, ValueError) as error:
        cause = str(error).replace("nested[0][" if are_numbers else "nested[", "samples[")
        if "feature shape" in cause:
            cause += " If that axis is ragged too, give each sample as a list."
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Cannot collate {_name(field)}: {cause}") from None


def _collate_field(values: list[Any], key: Any, model: Any, field: str) -> Any:
    def pick(value: Any, sample: int) -> Any:
        if isinstance(value, _LISTS):
            return [pick(item, sample) for item in value]
        if not _has_same_fields(value, model):
            raise ValueError(
                f"Cannot collate {_name(field)}: samples[{sample}] has {_describe(value)}, but an "
                f"earlier one is {_describe(model)}. Tuples and dicts must have the same fields "
                "throughout. For a sequence, use a list."
            )
        return value[key]

    picked = [pick(value, sample) for sample, value in enumerate(values)]
    return _collate(picked, f"{field}[{key!r}]")


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, _LISTS):
            yield from _leaves(value)
        else:
            yield value


def _has_same_fields(value: Any, model: Any) -> bool:
    if isinstance(model, Mapping):
        return isinstance(value, Mapping) and value.keys() == model.keys()
    return (
        isinstance(value, tuple)
        and len(value) == len(model)
        and getattr(value, "_fields", None) == getattr(model, "_fields", None)
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in NUMERIC
    return isinstance(value, (*_NUMBERS, Tensor, Ragged))


def _is_text_or_other(values: list[Any]) -> bool:
    """Of a field with no number in it: whether it is no failed attempt at a sequence of them."""
    if not any(isinstance(value, _LISTS) for value in values):
        return True
    one_of_each_type = {type(leaf): leaf for leaf in _leaves(values)}.values()
    present = [leaf for leaf in one_of_each_type if not is_missing(leaf)]
    return bool(present) and not any(map(cast_for, present))


def _is_number(value: Any) -> bool:
    return _is_numeric(value) and not getattr(value, "shape", ())


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple):
        return f"a {type(value).__name__} of {len(value)} fields"
    return f"a value of type {type(value).__name__}"


def _name(field: str) -> str:
    return f"the field {field}" if field else "the samples"
