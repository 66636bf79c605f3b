"""`generate` and `beam_search`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded._arguments import checked_integer, checked_number
from unpadded.backends.batch import IndexArray
from unpadded.backends.decoding import Strategy, Trail
from unpadded.compiler.record import Arguments
from unpadded.ragged import Ragged
from unpadded.ragged.container import unchecked
from unpadded.recurrence.decoding.decoder import Decoder
from unpadded.recurrence.decoding.dispatch import Found, dispatch
from unpadded.recurrence.decoding.prompt import read_prompt
from unpadded.recurrence.decoding.stepwise import beam_search_stepwise, generate_stepwise
from unpadded.recurrence.scan import scan
from unpadded.steps.eager import take
from unpadded.steps.executable import resolve_backend
from unpadded.steps.flat_step import FlatStep, Step, uncompiled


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
    return_state: bool = False,
    backend: str = "auto",
) -> Any:
    """Feeds `step` its own tokens, and returns them as `[batch, token*]`.

    >>> def count_down(token, state):
    ...     return torch.eye(5)[token - 1].log(), state
    >>> generate(count_down, torch.tensor([2, 4]), None, eos=0, max_length=3).tolist()
    [[1, 0], [3, 2, 1]]

    A sequence ends with `eos`, which is kept, or at `max_length` tokens, and then leaves the
    batch. Of equally likely tokens, the lowest is taken. The step runs without gradients.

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
        generator: The source of the samples, in place of torch's global one. Backends agree
            on the distribution, but each draws its own samples from a seed.
        return_state: Returns `(tokens, state)`. To resume, pass each sequence's last token as
            `first`, and `state` as `init`.
        backend: As for `scan`. `"native"` runs the whole search in one call. With `"eager"`, which
            `"auto"` means off the CPU, the step's state may be ragged, or change its shape.
    """
    if torch.compiler.is_dynamo_compiling():
        options = {"eos": eos, "max_length": max_length, "static": static, "backend": backend}
        sampling = {"temperature": temperature, "top_k": top_k, "generator": generator}
        return uncompiled(generate)(
            step, first, init, **options, **sampling, return_state=return_state
        )
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"generator is {generator!r}, but must be one like torch.Generator().manual_seed(0)."
        )
    temperature = checked_number(temperature, "temperature", least=0)
    top_k = None if top_k is None else checked_integer(top_k, "top_k", least=1)
    strategy = Strategy(
        _checked_eos(eos),
        checked_integer(max_length, "max_length", least=0),
        temperature=0.0 if top_k == 1 else temperature,
        top_k=top_k if temperature else None,
        generator=generator,
    )
    with torch.no_grad():
        flat, leaves = read_prompt(step, first, init, static)
        if not (first.numel() and strategy.max_length):
            resolve_backend(backend)
            tokens = owners = np.empty(0, np.int64)
            states: Any = [state.clone() for state in leaves.states]
        elif isinstance(way := dispatch(flat, leaves, strategy, backend), Found):
            tokens, owners, states = way.trail.tokens, way.trail.owners, way.states
        else:
            with way.context:
                decoder = Decoder(way.step, leaves, strategy.eos)
                tokens, owners, states = generate_stepwise(decoder, strategy, return_state)
    order = owners.argsort(kind="stable")
    result = _grouped(_tensor(tokens[order], first), owners[order], first)
    return (result, flat.trees[1].build(states)) if return_state else result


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
    backend: str = "auto",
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
    sequence leaves the batch once no extension can score above the `beam` best that it has. Ties go
    to the extension of the better hypothesis, then to the lower token, and at last to the shorter.

    The other arguments are those of `generate`, but the step must return log-probabilities, not
    logits. Gradients flow from the scores, for which a native search runs `scan` on its winners.
    Call this under `torch.no_grad()` if you need none.
    """
    if torch.compiler.is_dynamo_compiling():
        options = {"eos": eos, "max_length": max_length, "static": static, "backend": backend}
        return uncompiled(beam_search)(
            step, first, init, **options, beam=beam, length_penalty=length_penalty
        )
    strategy = Strategy(
        _checked_eos(eos),
        checked_integer(max_length, "max_length", least=1),
        beam := checked_integer(beam, "beam", least=1),
        checked_number(length_penalty, "length_penalty"),
    )
    flat, leaves = read_prompt(step, first, init, static)
    if len(first) == 0:
        resolve_backend(backend)
        nothing = Ragged.from_lengths(leaves.xs[0], [])
        return Ragged.from_lengths(nothing, []), nothing.to(torch.get_default_dtype())
    if isinstance(way := dispatch(flat, leaves, strategy, backend), Found):
        trail, scores = way.trail, torch.from_numpy(way.trail.scores).to(way.dtype)
    else:
        with way.context:
            trail, scores = beam_search_stepwise(Decoder(way.step, leaves, strategy.eos), strategy)

    winners = _winners(trail, beam)
    hypotheses, owners = _traced_back(trail, winners, first), trail.owners[winners]
    scores = scores[_tensor(winners, scores)]
    if isinstance(way, Found) and way.needs_gradients and len(winners):
        again = _totals(flat, leaves, hypotheses, _tensor(owners, first), backend)
        again = again / hypotheses.lengths.to(again.dtype) ** strategy.length_penalty
        scores = scores + (again - again.detach())
    return _grouped(hypotheses, owners, first), _grouped(scores, owners, first)


def _checked_eos(eos: Any) -> int | None:
    return None if eos is None else checked_integer(eos, "eos", least=0)


def _winners(trail: Trail, beam: int) -> IndexArray:
    """The last entries of each sequence's best hypotheses, best first."""
    ends = np.flatnonzero(trail.scores > -math.inf)
    ends = ends[np.lexsort((-trail.scores[ends], trail.owners[ends]))]
    owners = trail.owners[ends]
    return ends[np.arange(len(ends)) - owners.searchsorted(owners) < min(beam, len(ends))]


def _traced_back(trail: Trail, ends: IndexArray, like: Tensor) -> Ragged:
    parents, entries, lengths = trail.parents.tolist(), list[int](), []
    for entry in reversed(ends.tolist()):
        before = len(entries)
        while entry >= 0:
            entries.append(entry)
            entry = parents[entry]
        lengths.append(len(entries) - before)
    return Ragged.from_lengths(_tensor(trail.tokens[entries[::-1]], like), lengths[::-1])


def _totals(
    step: FlatStep, leaves: Arguments[Any], hypotheses: Ragged, owners: Tensor, backend: str
) -> Tensor:
    """The log-probability of each hypothesis, with its gradients."""
    first, init, static = (
        tree.build([take(leaf, owners) for leaf in part])
        for tree, part in zip(step.trees, leaves, strict=True)
    )
    tokens = hypotheses.flat_values
    fed = hypotheses.with_flat_values(tokens.roll(1).index_put((hypotheses.offsets[:-1],), first))
    log_probs = scan(step.function, fed, init, static=static, backend=backend)[0].flat_values
    totals: Tensor = fed.with_flat_values(log_probs.gather(1, tokens.unsqueeze(1))[:, 0]).sum(1)
    return totals


def _tensor(array: IndexArray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if like.is_cpu else tensor.to(like.device)


def _grouped(values: Tensor | Ragged, owners: IndexArray, first: Tensor) -> Ragged:
    """`owners` has the sequence of each of the values, and is sorted."""
    return unchecked(values, torch.from_numpy(owners.searchsorted(np.arange(first.numel() + 1))))
