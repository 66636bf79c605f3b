"""`TokenBatchSampler`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from unpadded._arguments import checked_integer
from unpadded.data.partition import Batch, Partitioner, Round
from unpadded.data.trainers import TrainerSampler, place_in_accelerate
from unpadded.ragged.offsets import Integers, read_integers

# It has to rise whenever the same arguments come to give other batches.
STATE_FORMAT = 1
# An attribute of a sampler that the first release pickled.
_RENAMED = {"_dealer": "_partitioner"}


class TokenBatchSampler(TrainerSampler):
    """Batches by a budget of real tokens: `DataLoader(dataset, batch_sampler=sampler, ...)`.

    >>> list(TokenBatchSampler([3, 4, 0, 2, 5], max_tokens=7, shuffle=False))
    [[0, 1, 2], [3, 4]]

    Across the ranks, every sequence is seen exactly once an epoch. Every rank takes the same
    number of batches, none of them empty, and those taken together have similar token counts.
    That number, `len(sampler)`, may differ a little between epochs, unless Lightning or accelerate
    sets them.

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
        if counts.min(initial=0) < 0:
            raise ValueError(f"lengths[{counts.argmin()}] is {counts.min()}, which is negative.")
        if counts.max(initial=0) > max_tokens:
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
        self._latest_rounds: dict[tuple[int, int], list[Round]] = {}
        self._sized_by: int | None = None  # the epoch whose length every other must have
        self._epoch = 0
        self._start = self._given = 0  # where the latest pass began, and the batches it has given
        self._next_start = 0

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._latest_rounds, self._sized_by = {}, None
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
        return len(self._ranks_to_give()) * len(self._rounds(self._epoch, self._sized_by))

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since a DataLoader with workers makes one iterator that it never reads.
        ranks = self._ranks_to_give()
        self._start, self._given, self._next_start = self._next_start, 0, 0
        for batches in self._rounds(self._epoch, self._sized_by)[self._start :]:
            self._given += 1
            yield from (list(batches[rank]) for rank in ranks)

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
        if self._sized_by is not None:
            place["sized_by_epoch"] = self._sized_by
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
        needed = ("format", *self._settings, "epoch", "batches_done")
        if missing := [key for key in needed if key not in state]:
            raise ValueError(f"The state lacks {', '.join(missing)}. Take it from state_dict().")
        for name, ours in self._settings.items():
            if state[name] != ours:
                raise ValueError(_other_setting(name, state[name], ours))
        epoch, done = (
            checked_integer(state[key], key, least=0) for key in ("epoch", "batches_done")
        )
        if (sized_by := state.get("sized_by_epoch")) is not None:
            sized_by = checked_integer(sized_by, "sized_by_epoch", least=0)
        if done > (count := len(self._rounds(epoch, sized_by))):
            raise ValueError(f"The state has {done} batches done, but epoch {epoch} has {count}.")
        self._sized_by = sized_by
        self._go_to(epoch, done)

    def _go_to(self, epoch: int, start: int) -> None:
        self._epoch, self._start, self._next_start, self._given = epoch, start, start, 0

    def _set_epoch_of_same_length(self, epoch: int) -> None:
        if self._sized_by is None:
            self._sized_by = self._epoch
        self.set_epoch(epoch)

    def _move_to(self, rank: int, world_size: int) -> None:
        if world_size != self.world_size:
            if self._next_start:
                raise ValueError(_other_setting("world_size", self.world_size, world_size))
            self._partitioner, self._latest_rounds = self._partitioner.for_ranks(world_size), {}
            self._settings = self._settings | {"world_size": world_size}
        self.rank, self.world_size = rank, world_size

    def _ranks_to_give(self) -> range:
        """accelerate keeps one batch of each round by itself, so it is given them all."""
        if place := place_in_accelerate():
            self._move_to(*place)
            return range(self.world_size)
        return range(self.rank, self.rank + 1)

    def _rounds(self, epoch: int, sized_by: int | None) -> list[Round]:
        """Those of `epoch`, which are as many as the epoch `sized_by` has."""
        sized_by = epoch if sized_by is None or not self._shuffle else sized_by
        if (rounds := self._latest_rounds.get((epoch, sized_by))) is not None:
            return rounds
        # Unlike a Generator's, a RandomState's numbers are the same in every NumPy.
        key = np.random.SeedSequence(self._seed, spawn_key=(epoch,)).generate_state(4)
        random, order = np.random.RandomState(key), np.arange(self._sequences)
        if self._shuffle:
            random.shuffle(order)
        rounds = self._partitioner.partition(order.tolist())
        model = rounds if sized_by == epoch else self._rounds(sized_by, None)
        if len(rounds) != len(model):
            rounds = self._partitioner.repartition(model, random)
        self._latest_rounds = {(sized_by, sized_by): model, (epoch, sized_by): rounds}
        return rounds


def _other_setting(name: str, saved: object, ours: object) -> str:
    return (
        f"The state was saved with {name}={saved!r}, but this sampler has {name}={ours!r}, so its "
        "batches differ. Build it with the same arguments, or start an epoch with set_epoch."
    )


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
