"""Metrics that a program computes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from unpadded.fluid import unique_name
from unpadded.fluid.building import Layer, persistable
from unpadded.fluid.errors import refuse
from unpadded.fluid.layers.basics import stored
from unpadded.fluid.layers.indexing import argsort, plain_ids, topk
from unpadded.fluid.layers.lod import sequence_erase
from unpadded.fluid.op_types import defines
from unpadded.fluid.values import Value, levels_of, rows_of, sequences, unpadded
from unpadded.fluid.variable import Spec, Variable

_RATIO, _COUNT = Spec((1,), torch.float32), Spec((1,), torch.int64)
# The tags of each scheme, in the order of their numbers: begin, inside, end and single.
_SCHEMES = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}


def accuracy(
    input: Variable,
    label: Variable,
    k: int = 1,
    correct: Variable | None = None,
    total: Variable | None = None,
) -> Variable:
    """The share of rows whose label is among their `k` highest scores. Ties go to the first."""
    best = topk(input, 1) if k == 1 else [x[:, :k] for x in argsort(input, descending=True)]
    share, right, rows = Layer("accuracy").emit(_accuracy, [*best, label])
    share.stop_gradient = True
    stored(right, correct)
    stored(rows, total)
    return share


@defines("accuracy: Out Indices Label -> Accuracy Correct Total", "drop")
def _accuracy(scores: Tensor, best: Tensor, label: Tensor) -> tuple[Tensor, ...]:
    label = plain_ids(label).unsqueeze(-1)
    if label.shape != (len(best), 1):
        raise ValueError(
            f"The label has shape {list(label.shape)}, but must have {[len(best), 1]}."
        )
    right = (best == label).sum(dtype=torch.int32).reshape(1)
    return (right / max(len(best), 1)).float(), right, torch.full_like(right, len(best))


def auc(
    input: Variable,
    label: Variable,
    curve: str = "ROC",
    num_thresholds: int = 2**12 - 1,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """The area under the ROC curve of all runs, that of the last `slide_steps`, and the counts."""
    refuse("auc", curve=curve != "ROC")
    layer, bins = Layer("auc"), num_thresholds + 1
    recent, overall = ((1 + slide_steps) * bins + 1,), (1, bins)
    counts = [
        persistable(unique_name.generate("_generated_var"), Spec(shape, torch.int64), 0)
        for shape in (recent, recent, overall, overall)
    ]
    areas = [layer.new_variable(Spec((1,), torch.float64)) for _ in range(2)]
    for area, pair, steps in zip(areas, (counts[2:], counts[:2]), (0, slide_steps), strict=True):
        attrs = {"num_thresholds": num_thresholds, "slide_steps": steps}
        layer.emit(_auc, [input, label, *pair], attrs, into=[area, *pair])
    return areas[0], areas[1], counts


@defines("auc: Predict Label StatPos StatNeg -> AUC StatPosOut StatNegOut", "drop")
def _auc(
    probs: Tensor, label: Tensor, *old: Tensor, num_thresholds: int = 4095, slide_steps: int = 1
) -> tuple[Tensor, ...]:
    """With `slide_steps`, the counts are a ring of histograms, their sum, and a count of runs."""
    bins, chances = num_thresholds + 1, probs.detach()[:, -1]
    if ((chances < 0) | (chances > 1)).any():
        raise ValueError("auc takes probabilities, but one is outside [0, 1].")
    places, is_positive = (chances * num_thresholds).long(), label.flatten() != 0
    new, sums = [counts.clone() for counts in old], []
    for counts, chosen in zip(new, (is_positive, ~is_positive), strict=True):
        flat, fresh = counts.view(-1), places[chosen].bincount(minlength=bins)
        ring = flat[: (slide_steps + 1) * bins].view(-1, bins)
        if slide_steps:
            oldest = int(flat[-1]) % slide_steps
            ring[-1] -= ring[oldest]
            ring[oldest] = fresh
            flat[-1] += 1
        ring[-1] += fresh
        sums.append(ring[-1].double())
    return area_under_roc(*sums).reshape(1), *new


def area_under_roc(positives: Tensor, negatives: Tensor) -> Tensor:
    """From histograms of the scores. It is 0 if either is empty."""
    beaten = negatives.cumsum(0) - negatives / 2
    return (positives * beaten).sum() / (positives.sum() * negatives.sum()).clamp(min=1)


def chunk_eval(
    input: Variable,
    label: Variable,
    chunk_scheme: str,
    num_chunk_types: int,
    excluded_chunk_types: Sequence[int] | None = None,
    seq_length: Variable | None = None,
) -> list[Variable]:
    """Precision, recall and F1, then the numbers of guessed, true and correct chunks."""
    if chunk_scheme not in _SCHEMES:
        raise ValueError(
            f"chunk_scheme must be one of {', '.join(_SCHEMES)}, not {chunk_scheme!r}."
        )
    attrs = {
        "chunk_scheme": chunk_scheme,
        "num_chunk_types": num_chunk_types,
        "excluded_chunk_types": tuple(excluded_chunk_types or ()),
    }
    specs = [_RATIO] * 3 + [_COUNT] * 3
    return Layer("chunk_eval").emit(_chunk_eval, [input, label, seq_length], attrs, specs=specs)


@defines(
    "chunk_eval: Inference Label SeqLength? -> Precision Recall F1-Score"
    " NumInferChunks NumLabelChunks NumCorrectChunks",
    "read",
    chunk_scheme=tuple(_SCHEMES),
)
def _chunk_eval(
    guess: Value,
    truth: Value,
    lengths: Value | None,
    *,
    chunk_scheme: str = "IOB",
    num_chunk_types: int = 0,
    excluded_chunk_types: Sequence[int] = (),
) -> list[Tensor]:
    guesses, truths = _id_lists(guess, lengths), _id_lists(truth, lengths)
    if [*map(len, guesses)] != [*map(len, truths)]:
        raise ValueError("The guesses and the labels must have sequences of the same lengths.")
    skipped = {num_chunk_types, *excluded_chunk_types}
    found, real = (_chunks(tags, _SCHEMES[chunk_scheme], skipped) for tags in (guesses, truths))
    counts = len(found), len(real), len(found & real)
    results = [*precision_recall_f1(*counts), *counts]
    return [torch.tensor([result], device=guess.device) for result in results]


def precision_recall_f1(guessed: int, true: int, correct: int) -> tuple[float, float, float]:
    return correct / max(guessed, 1), correct / max(true, 1), 2 * correct / max(guessed + true, 1)


def _chunks(batch: list[list[int]], scheme: str, skipped: set[int]) -> set[tuple[int, ...]]:
    """The sequence, start, stop and type of each chunk."""
    found: set[tuple[int, ...]] = set()
    for row, ids in enumerate(batch):
        tags = [(number // len(scheme), scheme[number % len(scheme)]) for number in ids]
        breaks = [
            at
            for at, ((kind, tag), (next_kind, next_tag)) in enumerate(pairwise(tags), 1)
            if kind != next_kind or tag in "ES" or next_tag in "BS"
        ]
        spans = pairwise([0, *breaks, len(tags)]) if tags else ()
        found |= {(row, a, b, tags[a][0]) for a, b in spans if tags[a][0] not in skipped}
    return found


def edit_distance(
    input: Variable,
    label: Variable,
    normalized: bool = True,
    ignored_tokens: Sequence[int] | None = None,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> list[Variable]:
    """The Levenshtein distance of each pair of sequences, and the number of pairs."""
    if ignored_tokens:
        input, label = sequence_erase(input, ignored_tokens), sequence_erase(label, ignored_tokens)
    inputs, specs = (
        [input, label, input_length, label_length],
        [Spec((-1, 1), torch.float32), _COUNT],
    )
    return Layer("edit_distance").emit(_distances, inputs, {"normalized": normalized}, specs=specs)


@defines("edit_distance: Hyps Refs HypsLength? RefsLength? -> Out SequenceNum", "read")
def _distances(
    guess: Value, truth: Value, *lengths: Value | None, normalized: bool = False
) -> tuple[Tensor, Tensor]:
    guesses, truths = map(_id_lists, (guess, truth), lengths)
    if len(guesses) != len(truths):
        raise ValueError(f"There are {len(guesses)} guesses for {len(truths)} labels.")
    if normalized and not all(truths):
        raise ValueError("A distance cannot be normalized by the length of an empty label.")
    found = [
        _levenshtein(a, b) / (len(b) if normalized else 1)
        for a, b in zip(guesses, truths, strict=True)
    ]
    distances = torch.tensor(found, dtype=torch.float32, device=guess.device).reshape(-1, 1)
    return distances, torch.tensor([len(found)], device=guess.device)


def _levenshtein(first: list[int], second: list[int]) -> int:
    targets = np.array(second)
    row = steps = np.arange(len(second) + 1)
    for token in first:
        row = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (targets != token)))
        row = np.minimum.accumulate(row - steps) + steps  # insertions
    return int(row[-1])


def _id_lists(value: Value, lengths: Value | None) -> list[list[int]]:
    x = levels_of(sequences(unpadded(value, lengths)))[-1]
    ids = plain_ids(rows_of(x)).tolist()
    return [ids[start:stop] for start, stop in pairwise(x.offsets.tolist())]
