"""What Lightning and accelerate expect of a batch sampler, for one that knows of ranks itself."""

from __future__ import annotations

import copy
import sys
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import Sampler

from unpadded.data.partition import Batch
from unpadded.ragged.callers import is_lightning, objects_of

_DISPATCH_DROPS = (
    "With dispatch_batches=True, accelerate cuts each round of batches into equal parts and drops "
    "the samples left over. A TokenBatchSampler's batches vary in size: leave that option out."
)


class TrainerSampler(Sampler[Batch]):
    """Both call `batch_sampler.sampler.set_epoch`. To give a sampler its rank, Lightning builds
    another: `type(old)(distributed_sampler, batch_size=old.batch_size, drop_last=...)`.
    """

    drop_last = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(original := kwargs.get("batch_size"), TrainerSampler):
            return super().__new__(cls)
        sampler, place = copy.copy(original), args[0]
        if hasattr(place, "num_replicas"):  # to predict, it rebuilds in a single process too
            sampler._move_to(place.rank, place.num_replicas)
        return _Rebuilt(sampler)

    def __getattr__(self, name: str) -> Any:
        # Not as properties, which would keep a subclass from having attributes of these names.
        if name == "sampler":
            return SimpleNamespace(set_epoch=self._set_epoch_of_same_length)
        # Lightning carries nothing else over. accelerate would take it for a number.
        if name == "batch_size" and is_lightning(sys._getframe(1), "resolve_sampler"):
            return self
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @abstractmethod
    def _move_to(self, rank: int, world_size: int) -> None:
        """Makes this the sampler of another rank."""

    @abstractmethod
    def _set_epoch_of_same_length(self, epoch: int) -> None:
        """Trainers read `len` once, and cut every longer epoch short."""


class _Rebuilt:
    """A finished sampler. It is of another class, or Python would go on to call `__init__`."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Batch]:
        yield from self._sampler


class Place(NamedTuple):
    rank: int
    world_size: int


def place_in_accelerate() -> Place | None:
    """This process, if accelerate is reading a sampler to deal its batches to the ranks in turn."""
    for reader in objects_of("accelerate", sys._getframe(1)):
        if type(reader).__name__ == "BatchSamplerShard":
            return Place(reader.process_index, reader.num_processes)
        if type(reader).__name__ == "DataLoaderDispatcher" and reader.state.num_processes > 1:
            warnings.warn(_DISPATCH_DROPS, stacklevel=2)
            return Place(reader.state.process_index, reader.state.num_processes)
    return None
