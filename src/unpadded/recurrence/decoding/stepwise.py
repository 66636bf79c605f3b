"""The searches in torch ops, a token at a time. They define what the native one finds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.backends.batch import IndexArray, inverse
from unpadded.backends.decoding import Strategy, Trail, check_a_token_is_possible, check_log_probs
from unpadded.recurrence.decoding.decoder import Decoder
from unpadded.steps.eager import join


def generate_stepwise(
    decoder: Decoder, strategy: Strategy, keeps_states: bool
) -> tuple[IndexArray, IndexArray, Sequence[Any]]:
    """The tokens in the order of the steps, the sequence of each, and perhaps the last states."""
    running = list(range(len(decoder.tokens)))
    chosen, owners, ended, finals = list[int](), list[int](), list[int](), []
    for _ in range(strategy.max_length):
        log_probs = decoder.predict()
        best, tokens = log_probs.max(dim=1)
        if not math.isfinite(sum(best.cpu().tolist())):
            check_log_probs(log_probs)
            check_a_token_is_possible(log_probs, running)
        decoder.tokens = _sample(log_probs, best, strategy) if strategy.temperature else tokens
        chosen += (latest := decoder.tokens.cpu().tolist())
        owners += running
        if strategy.eos not in latest:
            continue
        ends = np.array(latest) == strategy.eos
        if ends.all():
            break
        if keeps_states:
            ended += np.compress(ends, running).tolist()
            finals.append(decoder.states_of(_rows(ends)))
        rows, running = _rows(~ends), np.compress(~ends, running).tolist()
        decoder.tokens, decoder.states = decoder.tokens[rows], decoder.states_of(rows)
        decoder.select_statics(torch.tensor(running, device="cpu"))
    states = _joined([*finals, decoder.states], ended + running) if keeps_states else []
    return np.array(chosen, np.int64), np.array(owners, np.int64), states


def _rows(mask: Any) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask))


def _joined(pieces: list[Sequence[Any]], sequences: list[int]) -> list[Any]:
    for parts in zip(*pieces, strict=True):
        if len({(part.dtype, part.shape[1:]) for part in parts}) > 1:
            raise ValueError(
                "The sequences have ended with states of different shapes, which return_state "
                "cannot put in one batch. Keep what grows in a Ragged."
            )
    order = torch.from_numpy(inverse(np.array(sequences)))
    return join(pieces, order.to(pieces[0][0].device)) if pieces[0] else []


def _sample(log_probs: Tensor, best: Tensor, strategy: Strategy) -> Tensor:
    top_k, tokens = strategy.top_k, None
    if top_k is not None and top_k < log_probs.shape[1]:
        log_probs, tokens = _best(log_probs, top_k)
    weights = ((log_probs - best.unsqueeze(1)) / strategy.temperature_in(best.dtype)).exp()
    picks = torch.multinomial(weights, 1, generator=strategy.generator)
    return (picks if tokens is None else tokens.gather(1, picks))[:, 0]


def beam_search_stepwise(decoder: Decoder, strategy: Strategy) -> tuple[Trail, Tensor]:
    """With the trail's scores as a tensor, through which gradients flow."""
    eos, max_length, penalty = strategy.eos, strategy.max_length, strategy.length_penalty
    running = torch.arange(len(decoder.tokens), device=decoder.tokens.device)
    # Every running sequence has the same number of slots, so `static` keeps its rows however the
    # hypotheses move between them. A slot without a hypothesis has a total of -inf.
    totals = torch.zeros(len(running), 1, dtype=torch.float32, device=running.device)
    entries, count, steps = torch.full_like(running, -1), 0, []
    finished = totals - math.inf  # the best scores so far
    for length in range(1, max_length + 1):
        check_log_probs(log_probs := decoder.predict())
        totals, rows, tokens = _extend(totals, log_probs, strategy.width(log_probs.shape[1]))
        ends = (tokens == (-1 if eos is None else eos)) | (length == max_length)
        scores = (totals / length**penalty).masked_fill(~ends, -math.inf)
        steps.append((tokens, running.unsqueeze(1).expand_as(rows), entries[rows], scores))
        finished = torch.cat([finished, scores.detach()], dim=1).topk(rows.shape[1]).values

        totals = totals.masked_fill(ends, -math.inf)
        top, leader = totals.detach().max(dim=1, keepdim=True)
        # A total can only fall, so at best it stays as it is until the most favoured length.
        hope = top[:, 0] / max((length + 1) ** penalty, max_length**penalty)
        stay = (hope > finished[:, -1]).nonzero()[:, 0]
        if len(stay) == 0:
            break
        numbers = torch.arange(count, count := count + rows.numel(), device=rows.device)
        # An empty slot repeats the leader, so that the step sees nothing that cannot occur.
        rows, decoder.tokens, entries = (
            torch.where(totals > -math.inf, part, part.gather(1, leader))[stay].flatten()
            for part in (rows, tokens, numbers.view_as(rows))
        )
        if length == 1 or len(stay) < len(running):
            running, totals, finished = running[stay], totals[stay], finished[stay]
            decoder.select_statics(running.repeat_interleave(totals.shape[1]))
        decoder.states = decoder.states_of(rows)
    fields = [torch.cat(parts).flatten() for parts in zip(*steps, strict=True)]
    return Trail(*(field.numpy(force=True) for field in fields)), fields[-1]


def _extend(totals: Tensor, log_probs: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best extensions as `[sequences, width]`: totals, the rows they extend, and tokens."""
    (sequences, slots), vocabulary = totals.shape, log_probs.shape[1]
    candidates = (totals.reshape(-1, 1) + log_probs).reshape(sequences, -1)
    if (missing := width - candidates.shape[1]) > 0:
        candidates = F.pad(candidates, (0, missing), value=-math.inf)
    totals, picks = _best(candidates, width)
    first_rows = slots * torch.arange(sequences, device=picks.device).unsqueeze(1)
    return totals, first_rows + (picks // vocabulary).clamp(max=slots - 1), picks % vocabulary


def _best(candidates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, but of equals the earlier comes first."""
    values, picks = candidates.topk(min(count + 1, candidates.shape[1]))
    if (values.detach().diff() == 0).any():  # never for -inf, whose order does not matter
        values, picks = candidates.sort(descending=True, stable=True)
    return values[:, :count], picks[:, :count]
