"""`paddle.reader`. A reader is a function that returns a fresh iterable of samples."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from unpadded.fluid.errors import unsupported_names

Reader = Callable[[], Iterable[Any]]


class ComposeNotAligned(ValueError):
    pass


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Reader:
    """Lists of `batch_size` samples."""
    if (size := int(batch_size)) <= 0:
        raise ValueError(f"batch_size must be positive, but is {batch_size}.")

    def batches() -> Iterator[list[Any]]:
        samples = iter(reader())
        while len(group := list(itertools.islice(samples, size))) >= (size if drop_last else 1):
            yield group

    return batches


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """Shuffles each run of `buf_size` samples, with Python's `random`."""

    def shuffled() -> Iterator[Any]:
        for group in batch(reader, max(buf_size, 1))():
            random.shuffle(group)
            yield from group

    return shuffled


def cache(reader: Reader) -> Reader:
    return tuple(reader()).__iter__


def chain(*readers: Reader) -> Reader:
    return lambda: itertools.chain.from_iterable(reader() for reader in readers)


def compose(*readers: Reader, check_alignment: bool = True) -> Reader:
    """One tuple of all the readers' fields."""

    def composed() -> Iterator[tuple[Any, ...]]:
        end = object()
        for samples in itertools.zip_longest(*(reader() for reader in readers), fillvalue=end):
            if any(sample is end for sample in samples):
                if check_alignment:
                    raise ComposeNotAligned("The readers have different numbers of samples.")
                return
            yield tuple(f for s in samples for f in (s if isinstance(s, tuple) else (s,)))

    return composed


def firstn(reader: Reader, n: int) -> Reader:
    return lambda: itertools.islice(reader(), n)


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    return lambda: map(func, *(reader() for reader in readers))


# Paddle runs the three below in the background. Here they give the same samples when asked.


def buffered(reader: Reader, size: int) -> Reader:
    return reader


def xmap_readers(
    mapper: Callable[[Any], Any],
    reader: Reader,
    process_num: int,
    buffer_size: int,
    order: bool = False,
) -> Reader:
    return map_readers(mapper, reader)


def multiprocess_reader(
    readers: Sequence[Reader], use_pipe: bool = True, queue_size: int = 1000
) -> Reader:
    return chain(*readers)


__getattr__ = unsupported_names(__name__)
