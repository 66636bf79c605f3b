"""Partitioning the sequences of an epoch into rounds. A round has one batch for each rank."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

Batch = list[int]
Round = list[Batch]


class Partitioner:
    """Once it is built, it can partition the sequences in any order: no later epoch fails."""

    def __init__(self, lengths: Sequence[int], max_tokens: int, ranks: int) -> None:
        if len(lengths) < ranks:
            raise ValueError(
                f"There are too few sequences: {len(lengths)}, for a world_size of {ranks}. "
                "Every rank needs at least one."
            )
        self._lengths, self._max_tokens, self._ranks = lengths, max_tokens, ranks
        self._shared = self._find_shared_batches()

    def for_ranks(self, ranks: int) -> Partitioner:
        return Partitioner(self._lengths, self._max_tokens, ranks)

    def partition(self, order: Sequence[int]) -> list[Round]:
        """Rounds that follow `order`, with no batch empty or over the budget."""
        cuts = self._cut(order)
        if cuts[0] < 0:
            rounds = self._singly(order)
        else:
            rounds = [self._balance(order[start:stop]) for start, stop in pairwise(cuts)]
        return self._assign(rounds, order)

    def repartition(self, model: list[Round], random: np.random.RandomState) -> list[Round]:
        """As many rounds as `model` has, drawn at random.

        Longest first packs tightest, but always alike. So the lengths are blurred, and less so
        each time that the batches do not fit. At worst, the model's own are put in a new order.
        """
        count, lengths = len(model) * self._ranks, np.array(self._lengths)
        order = random.permutation(len(lengths))
        for blur in (1.0, 0.25, 0.0):
            blurred = lengths[order] * random.uniform(1 - blur, 1 + blur, len(order))
            batches = self._spread(order[np.argsort(-blurred, kind="stable")].tolist(), count)
            if max(map(self._tokens, batches)) <= self._max_tokens:
                batches = [batches[at] for at in random.permutation(count)]
                return self._assign(self._in_rounds(batches), order.tolist())
        return self._assign([[*model[at]] for at in random.permutation(len(model))], order.tolist())

    def _assign(self, rounds: list[Round], order: Sequence[int]) -> list[Round]:
        """Puts the batches of each round in the order of the ranks that get them."""
        places = {sequence: at for at, sequence in enumerate(order)}
        totals, assigned = [0] * self._ranks, []
        for batches in rounds:
            # The largest batch goes to the rank that has had least, so differences do not add up.
            largest_first = sorted(batches, key=self._tokens, reverse=True)
            neediest_first = sorted(range(self._ranks), key=totals.__getitem__)
            for rank, batch in zip(neediest_first, largest_first, strict=True):
                batches[rank] = sorted(batch, key=places.__getitem__)
                totals[rank] += self._tokens(batch)
            assigned.append(batches)
        return assigned

    def _tokens(self, batch: Batch) -> int:
        return sum(map(self._lengths.__getitem__, batch))

    def _cut(self, order: Sequence[int]) -> list[int]:
        """Where the rounds start and end. The first is negative if the sequences run out."""
        cuts, loads = [0], [0] * self._ranks
        for at, sequence in enumerate(order):
            if loads[0] + self._lengths[sequence] > self._max_tokens:
                cuts.append(at)
                loads = [0] * self._ranks
            heapq.heapreplace(loads, loads[0] + self._lengths[sequence])
        cuts.append(len(order))
        # The last round may lack a sequence for some rank, and then borrows from those before it.
        for at in reversed(range(len(cuts) - 1)):
            cuts[at] = min(cuts[at], cuts[at + 1] - self._ranks)
        return cuts

    def _balance(self, sequences: Sequence[int]) -> Round:
        # Longest first is nearly always more even, but only the given order is sure to fit.
        longest_first = sorted(sequences, key=self._lengths.__getitem__, reverse=True)
        batches = self._spread(longest_first, self._ranks)
        fits = max(map(self._tokens, batches)) <= self._max_tokens
        return batches if fits else self._spread(sequences, self._ranks)

    def _spread(self, sequences: Sequence[int], count: int) -> list[Batch]:
        """Each goes to the batch with the fewest tokens, and among those the fewest sequences."""
        batches: list[Batch] = [[] for _ in range(count)]
        loads = [(0, 0, at) for at in range(count)]
        for sequence in sequences:
            tokens, size, at = loads[0]
            batches[at].append(sequence)
            heapq.heapreplace(loads, (tokens + self._lengths[sequence], size + 1, at))
        return batches

    def _singly(self, order: Sequence[int]) -> list[Round]:
        """The last resort: each sequence alone, but for the few that have to share a batch."""
        shared = {sequence: batch for batch in self._shared for sequence in batch}
        batches = [shared.get(s, [s]) for s in order if s not in shared or shared[s][0] == s]
        return self._in_rounds(batches)

    def _in_rounds(self, batches: list[Batch]) -> list[Round]:
        return [batches[at : at + self._ranks] for at in range(0, len(batches), self._ranks)]

    def _find_shared_batches(self) -> list[Batch]:
        """Batches of the shortest sequences that, with the others alone, make whole rounds."""
        sequences = len(self._lengths)
        surplus = sequences % self._ranks
        if surplus == 0:
            return []
        shortest = heapq.nsmallest(2 * surplus, range(sequences), key=self._lengths.__getitem__)
        for count in range(len(shortest), surplus, -1):
            batches: list[Batch] = []
            loads: list[int] = []
            for placed, sequence in enumerate(reversed(shortest[:count]), 1):
                room = self._max_tokens - self._lengths[sequence]
                at = next((at for at, load in enumerate(loads) if load <= room), len(loads))
                if at == len(loads):
                    batches.append([])
                    loads.append(0)
                batches[at].append(sequence)
                loads[at] += self._lengths[sequence]
                if placed - len(batches) == surplus:
                    return batches
        raise ValueError(
            f"Found no way to give {self._ranks} ranks the same number of batches: the {sequences} "
            f"sequences do not divide among them, and too few can share a batch of "
            f"{self._max_tokens} tokens. Raise max_tokens, or leave out {surplus} of the sequences."
        )
