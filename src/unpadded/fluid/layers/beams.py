"""Beam search a step at a time, for a `While` loop.

A step's results have two LoD levels: each source has prefixes, and each prefix has the candidates
that extend it. A candidate is a prefix of the next step.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.layers.arrays import checked_array
from unpadded.fluid.op_types import defines
from unpadded.fluid.values import TensorArray, Value, levels_of, nest, rows_of, sequences
from unpadded.fluid.variable import Spec, Variable


def beam_search(
    pre_ids: Variable,
    pre_scores: Variable,
    ids: Variable | None,
    scores: Variable,
    beam_size: int,
    end_id: int,
    level: int = 0,
    is_accumulated: bool = True,
    name: str | None = None,
    return_parent_idx: bool = False,
) -> list[Variable]:
    """The ids and scores of each source's `beam_size` best candidates.

    A prefix that has ended competes with its old score. A source whose best have all ended is
    left with none.
    """
    layer = Layer("beam_search", name)
    specs = [Spec((-1, 1), dtype, 2) for dtype in (torch.int64, layer.variable(scores).dtype)]
    attrs = {"beam_size": beam_size, "end_id": end_id, "level": level}
    attrs["is_accumulated"] = is_accumulated
    inputs = [pre_ids, pre_scores, ids, scores]
    results = layer.emit(_extend, inputs, attrs, specs=[*specs, Spec((-1,), torch.int32)])
    for result in results:
        result.is_untyped_if_empty = True
    return results if return_parent_idx else results[:2]


@defines(
    "beam_search: pre_ids pre_scores ids? scores -> selected_ids selected_scores parent_idx", "read"
)
def _extend(
    pre_ids: Value,
    pre_scores: Value,
    ids: Value | None,
    scores: Value,
    *,
    beam_size: int = 1,
    end_id: int = 0,
    level: int = 0,
    is_accumulated: bool = True,
) -> tuple[Value, Value, Tensor]:
    outer, *inner = levels_of(sequences(scores, "scores"))[level:]
    sources = outer.offsets.numpy()
    for below in inner:
        sources = below.offsets.numpy()[sources]
    table = rows_of(scores).detach().unsqueeze(-1).flatten(1)
    before, width = rows_of(pre_scores).detach().reshape(len(table), 1), table.shape[1]
    totals = (table if is_accumulated else before + table.log()).numpy(force=True).copy()
    words = (
        np.arange(width) if ids is None else rows_of(ids).numpy(force=True).reshape(totals.shape)
    )
    has_ended = rows_of(pre_ids).numpy(force=True).reshape(len(table)) == end_id
    words = np.where(has_ended[:, None], end_id, words)
    totals[has_ended] = before.numpy(force=True)[has_ended]

    chosen = [np.zeros(0, np.int64)]
    for start, stop in pairwise(sources):
        places = np.arange(start * width, stop * width)
        places = places[~has_ended[places // width] | (places % width == 0)]
        # Of equal scores the later prefix wins, as in Paddle.
        best = places[np.lexsort((-(places // width), -totals.flat[places]))[:beam_size]]
        if not has_ended[best // width].all():
            chosen.append(best[np.argsort(best // width, kind="stable")])
    places = np.concatenate(chosen)
    lod = [sources, np.searchsorted(places // width, np.arange(len(table) + 1))]
    found = [torch.from_numpy(a.flat[places][:, None]).to(table.device) for a in (words, totals)]
    parents = torch.from_numpy(places // width).to(table.device, torch.int32)
    return nest(found[0].long(), lod), nest(found[1], lod), parents


def beam_search_decode(
    ids: Variable, scores: Variable, beam_size: int, end_id: int, name: str | None = None
) -> list[Variable]:
    """Each source's hypotheses, best first, from the arrays of `beam_search`'s results."""
    specs = [Spec((-1,), checked_array(array).dtype, 2) for array in (ids, scores)]
    attrs = {"beam_size": beam_size, "end_id": end_id}
    return Layer("beam_search_decode", name).emit(_backtrace, [ids, scores], attrs, specs=specs)


@defines("beam_search_decode: Ids Scores -> SentenceIds SentenceScores", "read")
def _backtrace(
    ids: TensorArray, scores: TensorArray, *, beam_size: int = 1, end_id: int = 0
) -> list[Value]:
    # For each source, its hypotheses backwards, and the row of the step that each has reached.
    paths: list[list[list[tuple[int, float]]]] = [[] for _ in range(len(ids[0]))]
    rows: list[Any] = [None] * len(paths)
    for step_ids, step_scores in zip(ids.tolist()[::-1], scores.tolist()[::-1], strict=True):
        levels = levels_of(step_ids)
        if len(levels) != 2 or len(step_ids) != len(paths):
            raise ValueError("Each step must have two LoD levels, and the same number of sources.")
        sources, prefixes = (level.offsets.numpy() for level in levels)
        words, totals = (rows_of(value).flatten().tolist() for value in (step_ids, step_scores))
        for at, (start, stop) in enumerate(pairwise(prefixes[sources])):
            if not paths[at]:
                rows[at], paths[at] = np.arange(start, stop), [[] for _ in range(start, stop)]
            for path, row in zip(paths[at], rows[at], strict=True):
                if words[row] != end_id or not path:
                    path.append((words[row], totals[row]))
            rows[at] = np.searchsorted(prefixes, rows[at], "right") - 1
    ranked = [path for group in paths for path in sorted(group, key=lambda path: -path[0][1])]
    lod = [np.cumsum([0, *map(len, level)]) for level in (paths, ranked)]
    return [
        nest(rows_of(array[0]).new_tensor([t[at] for path in ranked for t in path[::-1]]), lod)
        for at, array in enumerate((ids, scores))
    ]


def gather_tree(ids: Variable, parents: Variable) -> Variable:
    """Whole hypotheses, from the `[steps, batch, beam]` ids and parents of each step."""
    return apply(_gather_tree, ids, parents)


@defines("gather_tree: Ids Parents -> Out", "drop")
def _gather_tree(ids: Tensor, parents: Tensor) -> Tensor:
    beams = torch.arange(ids.shape[2], device=ids.device).expand(ids.shape[1:])
    result = torch.empty_like(ids)
    for step in reversed(range(len(ids))):
        result[step], beams = ids[step].gather(1, beams), parents[step].gather(1, beams).long()
    return result
