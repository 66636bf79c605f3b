"""Partitioning the sequences of an epoch into rounds. A round has one batch for each rank."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import pairwise

Batch = list[int]
Round = list[Batch]


class Partitioner:
    """Once it is built, it can partition the sequences in any order: no later epoch fails."""

    def __init__(self, lengths: Sequence[int], max_tokens: int, ranks: int) -> None:
        self._lengths, self._max_tokens, self._ranks = lengths, max_tokens, ranks
        self._shared = self._find_shared_batches()

    def partition(self, order: Sequence[int]) -> list[Round]:
        """Rounds that follow `order`, with no batch empty or over the budget."""
        cuts = self._cut(order)
        if cuts[0] < 0:
            rounds = self._singly(order)
        else:
            rounds = [self._balance(order[start:stop]) for start, stop in pairwise(cuts)]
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
        batches = self._spread(sorted(sequences, key=self._lengths.__getitem__, reverse=True))
        fits = max(map(self._tokens, batches)) <= self._max_tokens
        return batches if fits else self._spread(sequences)

    def _spread(self, sequences: Sequence[int]) -> Round:
        """Each goes to the batch with the fewest tokens, and among those the fewest sequences."""
        batches: Round = [[] for _ in range(self._ranks)]
        loads = [(0, 0, at) for at in range(self._ranks)]
        for sequence in sequences:
            tokens, count, at = loads[0]
            batches[at].append(sequence)
            heapq.heapreplace(loads, (tokens + self._lengths[sequence], count + 1, at))
        return batches

    def _singly(self, order: Sequence[int]) -> list[Round]:
        """The last resort: each sequence alone, but for the few that have to share a batch."""
        shared = {sequence: batch for batch in self._shared for sequence in batch}
        batches = [shared.get(s, [s]) for s in order if s not in shared or shared[s][0] == s]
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
