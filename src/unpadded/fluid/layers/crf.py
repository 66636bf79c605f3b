"""A linear-chain CRF. Its parameter holds the start scores, the end scores, then `[from, to]`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer
from unpadded.fluid.explaining import run_scan
from unpadded.fluid.layers.indexing import plain_ids
from unpadded.fluid.op_types import defines
from unpadded.fluid.param_attr import Attr, as_param_attr, weight
from unpadded.fluid.values import Value, levels_of, rows_of, sequences, unpadded
from unpadded.fluid.variable import Spec, Variable
from unpadded.ragged import Ragged


def linear_chain_crf(
    input: Variable, label: Variable, param_attr: Attr = None, length: Variable | None = None
) -> Variable:
    """The negative log-likelihood of each sequence's labels, as `[sequences, 1]`.

    With `length`, the input and the labels are padded.
    """
    layer = Layer("linear_chain_crf")
    x = layer.variable(input)
    table = weight(layer, param_attr, [x.shape[-1] + 2, x.shape[-1]], x.dtype)
    attrs, spec = {"label": layer.name}, Spec((-1, 1), x.dtype)
    return layer.emit(_cost, [x, label, table, length], attrs, specs=[spec])[0]


def crf_decoding(
    input: Variable, param_attr: Attr, label: Variable | None = None, length: Variable | None = None
) -> Variable:
    """The best tag of each token, or with `label`, 1 where that tag is the label.

    `param_attr` names the parameter of `linear_chain_crf`.
    """
    if as_param_attr(param_attr).name is None:
        raise ValueError("crf_decoding needs a param_attr with the name of the CRF's parameter.")
    layer = Layer("crf_decoding")
    x = layer.variable(input)
    table = weight(layer, param_attr, [x.shape[-1] + 2, x.shape[-1]], x.dtype)
    attrs, spec = {"label": layer.name}, Spec((x.shape[0], 1), torch.int64, max(x.lod_level, 1))
    spec = Spec(x.shape[:2], torch.int64) if length else spec
    return layer.emit(_decode, [x, label, table, length], attrs, specs=[spec])[0]


@defines(
    "linear_chain_crf: Emission Label Transition Length? -> LogLikelihood;"
    " Alpha EmissionExps TransitionExps",
    "read",
)
def _cost(
    value: Value, labels: Value, table: Tensor, length: Value | None, *, label: str = ""
) -> Tensor:
    value, labels = unpadded(value, length), unpadded(labels, length)
    xs = levels_of(sequences(value))[-1]
    tags = _tags(xs, labels)
    end, moves = table[1], table[2:]

    def forward_algorithm(emitted: Tensor, arriving: Tensor) -> tuple[Tensor, Tensor]:
        scores = arriving + emitted
        return scores, (scores.unsqueeze(2) + moves).logsumexp(1)

    scores = run_scan(label, forward_algorithm, xs, table[0].expand(len(xs), -1))
    total: Tensor = (scores.last(default=0.0) + end).logsumexp(1)

    is_filled = (xs.lengths > 0).to(xs.device)
    # A token is reached from its predecessor's row of the table, and a first token from row 0.
    sources = (tags.roll(1) + 2).index_fill(0, xs.offsets[:-1].to(xs.device)[is_filled], 0)
    earned = xs.flat_values.gather(1, tags.unsqueeze(1)).squeeze(1) + table[sources, tags]
    gold = xs.with_flat_values(earned).sum(1) + end[xs.with_flat_values(tags).last(default=0)]
    return torch.where(is_filled, total - gold, 0.0).unsqueeze(1)


@defines("crf_decoding: Emission Label? Transition Length? -> ViterbiPath", "read")
def _decode(
    given: Value, labels: Value | None, table: Tensor, length: Value | None, *, label: str = ""
) -> Value:
    value, labels = unpadded(given, length), None if labels is None else unpadded(labels, length)
    xs = levels_of(sequences(value))[-1].detach()
    start, end, moves = table.detach().split_with_sizes([1, 1, len(table) - 2])

    def viterbi(emitted: Tensor, arriving: Tensor) -> tuple[Tensor, Tensor]:
        scores = arriving + emitted
        return scores, (scores.unsqueeze(2) + moves).amax(1)

    def backtrack(scores: Tensor, leaving: Tensor) -> tuple[Tensor, Tensor]:
        tag = (scores + leaving).argmax(1)
        return tag, F.embedding(tag, moves.T)

    scores = run_scan(label, viterbi, xs, start.expand(len(xs), -1))
    path = run_scan(f"{label}.backtrack", backtrack, scores, end.expand(len(xs), -1), reverse=True)
    tags = path.flat_values if labels is None else (path.flat_values == _tags(xs, labels)).long()
    if length is not None:
        return xs.with_flat_values(tags).to_padded(total_length=rows_of(given).shape[1])
    return sequences(value).with_flat_values(tags.unsqueeze(1))


def _tags(xs: Ragged, labels: Value) -> Tensor:
    tags = plain_ids(rows_of(labels))
    is_cut_alike = isinstance(labels, Tensor) or levels_of(labels)[-1].offsets.equal(xs.offsets)
    if tags.shape != xs.flat_values.shape[:1] or not is_cut_alike:
        raise ValueError(
            "label must have one tag for each token, in sequences of the same lengths."
        )
    return tags
