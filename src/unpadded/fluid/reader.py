"""Loaders, which turn what a Python generator yields into feeds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from unpadded.fluid.data_feeder import DataFeeder
from unpadded.fluid.decorators import Reader, batch
from unpadded.fluid.errors import EOFException, unsupported_names
from unpadded.fluid.lod_tensor import LoDTensor, create_lod_tensor
from unpadded.fluid.places import CPUPlace
from unpadded.fluid.variable import Variable, check_variable


class DataLoader:
    """Feeds `feed_list`, one batch a run, whatever the number of places.

        loader = fluid.io.DataLoader.from_generator([words, label], capacity=8)
        loader.set_sample_generator(reader, batch_size=32)
        for batch in loader():
            exe.run(feed=batch)

    If it is not `iterable`, `start()` makes it feed the runs of its program by itself. The run
    after the last batch raises `EOFException`, and `reset()` then rewinds it.
    """

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
    ) -> None:
        if not feed_list:
            raise ValueError(
                "A loader needs a feed_list. Only dygraph, which is not supported, has none."
            )
        self.feed_list = [check_variable(given, "Each of feed_list") for given in feed_list]
        self.iterable, self._return_list = iterable, return_list
        self._feeds: Callable[[], Iterator[dict[str, LoDTensor]]] | None = None
        self._running: Iterator[dict[str, LoDTensor]] | None = None
        self._program = self.feed_list[0].block.program
        if not iterable:
            self._program.readers.append(self)

    @classmethod
    def from_generator(cls, *args: Any, **kwargs: Any) -> DataLoader:
        return cls(*args, **kwargs)

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: object = None
    ) -> DataLoader:
        return self.set_sample_list_generator(batch(reader, batch_size, drop_last))

    def set_sample_list_generator(self, reader: Reader, places: object = None) -> DataLoader:
        feeder = DataFeeder(self.feed_list, CPUPlace(), self._program)
        self._feeds = lambda: map(feeder.feed, reader())
        return self

    def set_batch_generator(self, reader: Reader, places: object = None) -> DataLoader:
        """`reader` yields an array or a `LoDTensor` for each variable."""
        self._feeds = lambda: map(self._named, reader())
        return self

    decorate_paddle_reader = set_sample_list_generator
    decorate_tensor_provider = set_batch_generator

    def decorate_sample_generator(
        self, sample_generator: Reader, *args: Any, **kwargs: Any
    ) -> None:
        self.set_sample_generator(sample_generator, *args, **kwargs)

    decorate_sample_list_generator = set_sample_list_generator
    decorate_batch_generator = set_batch_generator

    def __iter__(self) -> Iterator[list[Any]]:
        """Paddle yields a feed for each place, so each batch comes in a list of one."""
        return ([[*feed.values()] if self._return_list else feed] for feed in self._begin())

    __call__ = __iter__

    def start(self) -> None:
        if self.iterable:
            raise ValueError(
                "An iterable loader is not started. Loop over it, and feed each batch."
            )
        self._running = self._begin()

    def reset(self) -> None:
        self._running = None

    def next_feed(self) -> dict[str, LoDTensor]:
        """For the executor. It is empty unless the loader has been started."""
        feed = {} if self._running is None else next(self._running, None)
        if feed is None:
            raise EOFException("The loader has no more batches. reset() it, and start() it again.")
        return feed

    def _begin(self) -> Iterator[dict[str, LoDTensor]]:
        if self._feeds is None:
            raise ValueError("This loader has no data. Call one of its set_*_generator methods.")
        return self._feeds()

    def _named(self, fields: Iterable[Any]) -> dict[str, LoDTensor]:
        tensors = [
            field
            if isinstance(field, LoDTensor)
            else create_lod_tensor(np.atleast_1d(field), [], CPUPlace())
            for field in fields
        ]
        if len(tensors) != len(self.feed_list):
            raise ValueError(
                f"A batch has {len(tensors)} fields, but feed_list has {len(self.feed_list)}."
            )
        return {v.name: tensor for v, tensor in zip(self.feed_list, tensors, strict=True)}


PyReader = DataLoader

__getattr__ = unsupported_names(__name__)
