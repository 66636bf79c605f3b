"""`TokenBatchSampler`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from unpadded._arguments import checked_integer
from unpadded.data.partition import Batch, Partitioner
from unpadded.ragged.offsets import Integers, read_integers

# It has to rise whenever the same arguments come to give other batches.
STATE_FORMAT = 1
# The attributes of a sampler that the first release pickled.
_RENAMED = {"_dealer": "_partitioner", "_dealt": "_latest_batches"}


class TokenBatchSampler(Sampler[list[int]]):
    """Batches by a budget of real tokens: `DataLoader(dataset, batch_sampler=sampler, ...)`.

    >>> list(TokenBatchSampler([3, 4, 0, 2, 5], max_tokens=7, shuffle=False))
    [[0, 1, 2], [3, 4]]

    Across the ranks, every sequence is seen exactly once an epoch. Every rank takes the same
    number of batches, none of them empty, and those taken together have similar token counts.
    That number, `len(sampler)`, may differ a little between epochs.

    Args:
        lengths: The tokens of each sample. A sample of no tokens is batched like any other.
        max_tokens: The most tokens in one batch of one rank.
        shuffle: Draws the order from `seed` and from the epoch that `set_epoch` gives.
        seed: The same on every rank.
        rank: This process. The default is its rank in `torch.distributed`, or else 0.
        world_size: The number of processes, with its default from the same place, or else 1.
    """

    def __init__(
        self,
        lengths: Integers,
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.rank, self.world_size = _place(rank, world_size)
        self._shuffle, self._seed = bool(shuffle), checked_integer(seed, "seed", least=0)
        max_tokens = checked_integer(max_tokens, "max_tokens", least=1)
        counts = read_integers(lengths, "lengths")
        if len(counts) < self.world_size:
            raise ValueError(
                f"There are too few sequences: {len(counts)}, for a world_size of "
                f"{self.world_size}. Every rank needs at least one."
            )
        if counts.min() < 0:
            raise ValueError(f"lengths[{counts.argmin()}] is {counts.min()}, which is negative.")
        if counts.max() > max_tokens:
            raise ValueError(
                f"Sequence {counts.argmax()} has {counts.max()} tokens, but max_tokens is "
                f"{max_tokens}. Raise it, or split or leave out the sequences that are longer "
                f"({np.count_nonzero(counts > max_tokens)} of {len(counts)})."
            )
        self._sequences = len(counts)
        self._partitioner = Partitioner(counts.tolist(), max_tokens, self.world_size)
        self._settings = {
            "sequences": len(counts),
            "lengths_digest": hashlib.sha256(counts.astype("<i8").tobytes()).hexdigest()[:16],
            "max_tokens": max_tokens,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "world_size": self.world_size,
        }
        self._latest_batches: dict[int, list[Batch]] = {}
        self._epoch = 0
        self._start = self._given = 0  # where the latest pass began, and the batches it has given
        self._next_start = 0

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({_RENAMED.get(name, name): value for name, value in fields.items()})

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order. A state that was just loaded for this epoch keeps its place."""
        epoch = checked_integer(epoch, "epoch", least=0)
        self._go_to(epoch, self._next_start if epoch == self._epoch else 0)

    def __len__(self) -> int:
        """The batches of the whole epoch, even if it is resumed."""
        return len(self._batches(self._epoch))

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since a DataLoader with workers makes one iterator that it never reads.
        self._start, self._given, self._next_start = self._next_start, 0, 0
        for batch in self._batches(self._epoch)[self._start :]:
            self._given += 1
            yield list(batch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The place in the epoch, as plain data that is the same on every rank.

        A `DataLoader` with workers reads ahead of the training loop. Behind one, pass as `consumed`
        the number of batches that the present `for` loop has had from it.
        """
        consumed = (
            self._given if consumed is None else checked_integer(consumed, "consumed", least=0)
        )
        if consumed > self._given:
            raise ValueError(
                f"consumed is {consumed}, but this pass has given only {self._given} batches. "
                "Count from the start of the present loop, even if it resumed an epoch."
            )
        place = {"epoch": self._epoch, "batches_done": self._start + consumed}
        return {"format": STATE_FORMAT, **self._settings, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give the rest of the saved epoch."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}.")
        if state.get("format", STATE_FORMAT) != STATE_FORMAT:
            raise ValueError(
                f"The state has format {state['format']!r}, but this release reads {STATE_FORMAT}. "
                "Load it with the release that saved it, or start an epoch with set_epoch."
            )
        if missing := [key for key in self.state_dict() if key not in state]:
            raise ValueError(f"The state lacks {', '.join(missing)}. Take it from state_dict().")
        for name, ours in self._settings.items():
            if state[name] != ours:
                raise ValueError(
                    f"The state was saved with {name}={state[name]!r}, but this sampler has "
                    f"{name}={ours!r}, so its batches differ. Build it with the same arguments, "
                    "or start an epoch with set_epoch."
                )
        epoch, done = (
            checked_integer(state[key], key, least=0) for key in ("epoch", "batches_done")
        )
        if done > (count := len(self._batches(epoch))):
            raise ValueError(f"The state has {done} batches done, but epoch {epoch} has {count}.")
        self._go_to(epoch, done)

    def _go_to(self, epoch: int, start: int) -> None:
        self._epoch, self._start, self._next_start, self._given = epoch, start, start, 0

    def _batches(self, epoch: int) -> list[Batch]:
        if epoch not in self._latest_batches:
            order = np.arange(self._sequences)
            if self._shuffle:
                # Unlike a Generator's, a RandomState's numbers are the same in every NumPy.
                key = np.random.SeedSequence(self._seed, spawn_key=(epoch,)).generate_state(4)
                np.random.RandomState(key).shuffle(order)
            rounds = self._partitioner.partition(order.tolist())
            self._latest_batches = {epoch: [batches[self.rank] for batches in rounds]}
        return self._latest_batches[epoch]


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    in_group = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if in_group else 1
    world_size = checked_integer(world_size, "world_size", least=1)
    if rank is None and world_size > 1 and not in_group:
        raise ValueError(
            f"world_size is {world_size}, but there is no rank. "
            "Pass one, or call torch.distributed.init_process_group first."
        )
    if rank is None:
        rank = dist.get_rank() if world_size > 1 else 0
    if checked_integer(rank, "rank", least=0) >= world_size:
        raise ValueError(f"rank is {rank}, but must be below world_size, which is {world_size}.")
    return int(rank), world_size
