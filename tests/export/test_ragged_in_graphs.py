"""A `Ragged` whose lengths are data, against the same `Ragged` outside the graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from export.roads import (
    EXAMPLE,
    OTHERS,
    ROADS,
    Model,
    assert_holds_for_other_lengths,
    assert_same,
    each_road,
    padded,
)
from unpadded import Ragged

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def building(self, x, lengths):
    r, steps = Ragged.from_padded(x, lengths, padding_side="left"), x.shape[1]
    return [
        Ragged.from_padded(x),
        Ragged.from_padded(x.transpose(0, 1), lengths, batch_first=False),
        Ragged.from_mask(x, x[..., 0] > 0),
        Ragged.from_lengths(r.values, lengths.flip(0)),
        Ragged.from_offsets(r.values, r.offsets) + Ragged(r.values, r.offsets),
        r.to_padded(-1.0),
        r.to_padded(total_length=steps + 1, padding_side="left", batch_first=False),
        r.mask(),
    ]


def pooling(self, x, lengths):
    r = self.linear(Ragged.from_padded(x, lengths))
    weights = (r * x[:, :1]).sum(-1, keepdim=True).softmax(1)
    return [
        *(r.sum(1), r.sum((1, 2)), r.mean(1, keepdim=True), (r > 0).sum(1), r.logsumexp(1).exp()),
        *(r.amax(1, default=0), r.amin(1, default=1), r.log_softmax(1), (weights * r).sum(1)),
        *(r.first(default=0), r.last(default=x[:, 0]), r.lengths),
        torch.einsum("btd,bte->bde", r, r),
    ]


def per_token(self, x, lengths):
    r = Ragged.from_padded(x, lengths)
    ids = self.embed((r[..., 0] > 0).long())
    return [
        F.layer_norm(torch.cat([ids, 2 * r.tanh()], dim=-1), [8]),
        r.view(r.size(0), None, 2, 2).transpose(2, 3).flatten(2),
        *(r[:, 1:], r[:, :-1, :2], r[:, -3::2], r.flip(1), r.chunk(2, dim=-1)[1], r.sum()),
    ]


def operators(self, x, lengths):
    r, weight = Ragged.from_padded(x, lengths), self.linear.weight
    squares, row, alias = r.unflatten(2, (2, 2)), weight[0].exp(), (twice := 2 * r)
    twice -= row
    return [
        *(r @ weight, squares @ weight[:2, :2], weight[:2, :2] @ squares, r @ x[:, :2].mT),
        *(r - row, row - r, r / row, r.abs() ** row, row**r, r < row, row < r, r % row, alias),
        (r > 0) ^ (row > 1),
    ]


@each_road
@pytest.mark.parametrize("function", [building, pooling, per_token, operators])
def test_operations(function, road):
    model = Model(function, linear=nn.Linear(4, 4), embed=nn.Embedding(2, 4))
    assert_holds_for_other_lengths(road, model)


@each_road
def test_what_needs_a_token_in_every_sequence(road):
    def run(self, x, lengths):
        r = self.linear(Ragged.from_padded(x, lengths))
        return *r.max(1), r.argmin(1, keepdim=True), r.amax(1), r.last(), r[:, 0]

    model = Model(run, linear=nn.Linear(4, 4))
    graph = ROADS[road](model, padded(EXAMPLE))
    assert_same(graph, model, padded([1, 9, 3, 3]))
    if road != "onnx":
        with pytest.raises(RuntimeError, match="A sequence is empty"):
            graph(*padded(OTHERS[0]))


@each_road
def test_two_levels_as_input_and_output(road):
    def run(self, r):
        again = Ragged.from_padded(r.to_padded(), Ragged(r.values.lengths, r.offsets))
        return again + r.sum(2, keepdim=True), r.last(default=0).sum(1)

    def batch(lengths):
        inner = torch.randint(1, 4, (sum(lengths),))
        words = Ragged.from_lengths(torch.randn(int(inner.sum()), 4), inner)
        return (Ragged.from_lengths(words, lengths),)

    assert_holds_for_other_lengths(road, Model(run), batch)


@each_road
def test_tree_map_touches_the_tokens_alone(road):
    model = Model(lambda _, r: tree_map(lambda t: 2 * t, {"r": r}))
    assert_holds_for_other_lengths(road, model, lambda n: (Ragged.from_padded(*padded(n)),))
    assert len(tree_leaves(Ragged.from_list([[1], [2]]))) == 1


def summing(_, x, lengths):
    return Ragged.from_padded(x, lengths).cumsum(1)


@each_road
def test_what_needs_the_lengths_says_so(road):
    with pytest.raises(Exception, match="in a graph they are data"):
        ROADS[road](Model(summing), padded(EXAMPLE))


def picking(_, x, lengths):
    r = Ragged.from_padded((x > 0).long()[..., 0], lengths)
    rows = torch.tensor([1, 0])
    return r[rows], rows[r], 0 * torch.rand_like(r.float()), F.hardswish(r.float())


@pytest.mark.parametrize("function", [summing, picking])
def test_without_fullgraph_that_only_breaks_the_graph(function):
    torch.compiler.reset()
    model = Model(function)
    for lengths in OTHERS:
        assert_same(torch.compile(model, backend="aot_eager"), model, padded(lengths))
