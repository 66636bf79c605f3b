"""`generate` and `beam_search`."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded._arguments import checked_integer, checked_number
from unpadded.ragged import Ragged
from unpadded.recurrence.decoder import Decoder
from unpadded.steps.flat_step import Step


def generate(
    step: Step,
    first: Tensor,
    init: Any,
    *,
    eos: int | None,
    max_length: int,
    static: Any = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    generator: torch.Generator | None = None,
) -> Ragged:
    """Feeds `step` its own tokens, and returns them as `[batch, token*]`.

    >>> def count_down(token, state):
    ...     return torch.eye(5)[token - 1].log(), state
    >>> generate(count_down, torch.tensor([2, 4]), None, eos=0, max_length=3).tolist()
    [[1, 0], [3, 2, 1]]

    A sequence ends with `eos`, which is kept, or at `max_length` tokens, and then leaves the
    batch. The step runs without gradients: natively if `scan` would, and otherwise eagerly.

    Args:
        step: `step(token, state) -> (log_probs, state)`, from `[rows]` to `[rows, vocabulary]`.
            Logits work too.
        first: Each sequence's start token, which is not returned.
        init: The first state: a tree of tensors or `Ragged`s with a row for each sequence.
        eos: The token that ends a sequence, or `None` if there is none.
        max_length: The most tokens in a sequence, counting `eos`.
        static: Like `init`, but the same at every step. With it, the call is
            `step(token, state, static)`.
        temperature: 0 takes the likeliest token. Any other samples from
            `softmax(log_probs / temperature)`.
        top_k: Samples among so many of the likeliest tokens only.
        generator: The source of the samples, in place of torch's global one.
    """
    max_length = checked_integer(max_length, "max_length", least=0)
    temperature = checked_number(temperature, "temperature", least=0)
    top_k = None if top_k is None else checked_integer(top_k, "top_k", least=1)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"generator is {generator!r}, but must be one like torch.Generator().manual_seed(0)."
        )
    with torch.no_grad():
        decoder = Decoder(step, first, init, static, eos)
        running = torch.arange(len(first), device=first.device)
        owners, chosen = [running[:0]], [running[:0]]
        for _ in range(max_length if len(first) else 0):
            log_probs = decoder.predict()
            _check_a_token_is_possible(log_probs, running)
            tokens = _choose(log_probs, temperature, top_k, generator)
            owners.append(running)
            chosen.append(tokens)
            rows = (~decoder.is_eos(tokens)).nonzero()[:, 0]
            if len(rows) == 0:
                break
            if len(rows) < len(running):
                running, tokens = running[rows], tokens[rows]
                decoder.select_states(rows)
                decoder.select_statics(running)
            decoder.feed(tokens)
    return _grouped(torch.cat(chosen), torch.cat(owners), len(first))


def beam_search(
    step: Step,
    first: Tensor,
    init: Any,
    *,
    eos: int | None,
    max_length: int,
    beam: int,
    static: Any = None,
    length_penalty: float = 0.0,
) -> tuple[Ragged, Ragged]:
    """Finds up to `beam` likely outputs for each sequence, and returns `(tokens, scores)`.

    >>> def coin(token, state):
    ...     return torch.tensor([0.6, 0.4]).log().expand(len(token), 2), state
    >>> tokens, scores = beam_search(coin, torch.tensor([1]), None, eos=0, max_length=9, beam=2)
    >>> tokens.tolist(), scores.exp().flat_values
    ([[[0], [1, 0]]], tensor([0.6000, 0.2400]))

    `tokens` is `[batch, hypothesis*, token*]`, best first, and `scores` is `[batch, hypothesis*]`.
    A hypothesis ends with `eos`, which is kept, or at `max_length` tokens. Its score is its
    log-probability over `length ** length_penalty`. An impossible one is never returned, so a
    sequence may have fewer than `beam`, or none.

    Each step keeps the `beam` likeliest extensions of a sequence's hypotheses, and sets aside those
    that have ended. So a beam of 1 is greedy, and one that holds every candidate is exact. A
    sequence leaves the batch once no extension can score above the `beam` best that it has.

    The other arguments are those of `generate`, but the step must return log-probabilities, not
    logits. Gradients flow from the scores; call this under `torch.no_grad()` if you need none.
    """
    max_length = checked_integer(max_length, "max_length", least=1)
    beam = checked_integer(beam, "beam", least=1)
    length_penalty = checked_number(length_penalty, "length_penalty")
    decoder = Decoder(step, first, init, static, eos)
    running = torch.arange(len(first), device=first.device)
    if len(first) == 0:
        nothing = Ragged.from_lengths(running, [])
        return Ragged.from_lengths(nothing, []), nothing.to(torch.get_default_dtype())

    # Every running sequence has the same number of slots, so `static` keeps its rows however the
    # hypotheses move between them. A slot without a hypothesis has a total of -inf.
    totals = torch.zeros(len(first), 1, dtype=torch.float32, device=first.device)
    prefixes = running.new_empty(len(first), 0)
    best, ended = totals[:, :0], []
    for length in range(1, max_length + 1):
        totals, parents, tokens = _extend(totals, decoder.predict(), beam, max_length)
        ends = (decoder.is_eos(tokens) | (length == max_length)) & (totals > -math.inf)
        scores = totals / length**length_penalty
        found = torch.cat([prefixes[parents[ends]], tokens[ends].unsqueeze(1)], dim=1)
        ended.append((Ragged.from_padded(found), scores[ends], running[ends.nonzero()[:, 0]]))
        best = torch.cat([best, scores.detach().masked_fill(~ends, -math.inf)], dim=1)
        best = best.topk(min(beam, best.shape[1])).values

        totals = totals.masked_fill(ends, -math.inf)
        top, leader = totals.detach().max(dim=1, keepdim=True)
        # A total can only fall, so at best it stays as it is until the most favoured length.
        hope = top[:, 0] / max((length + 1) ** length_penalty, max_length**length_penalty)
        stay = (hope > (best[:, -1] if best.shape[1] == beam else -math.inf)).nonzero()[:, 0]
        if len(stay) == 0:
            break
        # An empty slot repeats the leader, so that the step sees nothing that cannot occur.
        parents, tokens = (
            torch.where(totals > -math.inf, part, part.gather(1, leader))[stay].flatten()
            for part in (parents, tokens)
        )
        if length == 1 or len(stay) < len(running):
            running, totals, best = running[stay], totals[stay], best[stay]
            decoder.select_statics(running.repeat_interleave(totals.shape[1]))
        prefixes = torch.cat([prefixes[parents], tokens.unsqueeze(1)], dim=1)
        decoder.select_states(parents)
        decoder.feed(tokens)

    hypotheses, scores, owners = (torch.cat(parts) for parts in zip(*ended, strict=True))
    order = scores.argsort(descending=True, stable=True)
    kept = _grouped(order, owners[order], len(first))[:, :beam]
    return (
        Ragged.from_offsets(hypotheses[kept.flat_values], kept.offsets),
        kept.with_flat_values(scores[kept.flat_values]),
    )


def _check_a_token_is_possible(log_probs: Tensor, sequences: Tensor) -> None:
    if (is_stuck := log_probs.amax(dim=1) == -math.inf).any():
        raise ValueError(
            f"The step gives every token of sequence {int(sequences[is_stuck][0])} a "
            "log-probability of -inf. Leave at least one possible, such as eos."
        )


def _choose(
    log_probs: Tensor, temperature: float, top_k: int | None, generator: torch.Generator | None
) -> Tensor:
    if temperature == 0:
        return log_probs.argmax(dim=1)
    if top_k is not None and top_k < log_probs.shape[1]:
        likeliest, tokens = log_probs.topk(top_k)
        picks = _choose(likeliest, temperature, None, generator)
        return tokens.gather(1, picks.unsqueeze(1))[:, 0]
    # The likeliest token's gap is 0, which no temperature may turn into -inf or NaN.
    gaps = log_probs - log_probs.amax(dim=1, keepdim=True)
    limits = torch.finfo(gaps.dtype)
    weights = (gaps / min(max(temperature, limits.tiny), limits.max)).exp()
    return torch.multinomial(weights, 1, generator=generator)[:, 0]


def _extend(
    totals: Tensor, log_probs: Tensor, beam: int, max_length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The best extensions as `[sequences, slots]`: totals, the rows they extend, and tokens."""
    (sequences, slots), vocabulary = totals.shape, log_probs.shape[1]
    candidates = (totals.reshape(-1, 1) + log_probs).reshape(sequences, -1)
    # No more slots than there are outputs. The exponent is capped to keep the power small.
    width = min(beam, vocabulary ** min(max_length, beam.bit_length()))
    if (missing := width - candidates.shape[1]) > 0:
        candidates = F.pad(candidates, (0, missing), value=-math.inf)
    totals, picks = candidates.topk(width)
    first_rows = slots * torch.arange(sequences, device=picks.device).unsqueeze(1)
    return totals, first_rows + picks // vocabulary, picks % vocabulary


def _grouped(values: Tensor, owners: Tensor, sequences: int) -> Ragged:
    """The values of each sequence, in the order that they have."""
    lengths = owners.bincount(minlength=sequences)
    return Ragged.from_lengths(values[owners.argsort(stable=True)], lengths.cpu())
