"""A step that reads a ragged memory gives what it gives on one dense memory at a time."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from reference import (
    BACKENDS,
    COMPILED,
    LENGTHS,
    assert_matches_reference,
    map_leaves,
    one_at_a_time,
    ragged,
    randn,
)

BATCH, WIDTH = len(LENGTHS), 6
# Beside LENGTHS: a memory that no step reads, and memories around the width of a vector.
MEMORIES = (5, 2, 1, 17, 8, 3, 33, 6, 16, 4)
WITH_EMPTIES = (0, 2, 4, 0, 1, 0, 9, 3, 0, 0)


class Decoder(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.query, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1, bias=False)
        self.key, self.mix = nn.Linear(WIDTH, 7), nn.Linear(3 * WIDTH, WIDTH)
        self.double()

    def forward(self, x, h, memory):
        context = self.attend(self, self.query(h), memory)
        h = self.mix(torch.cat([x, h, context], 1)).tanh()
        return (h, context), h


def additive(model, query, memory):
    scores = model.score(torch.tanh(memory + query.unsqueeze(1)))
    return (scores.softmax(dim=1) * memory).sum(dim=1)


def dot_product(model, query, memory):
    scores = memory @ query.unsqueeze(-1) / WIDTH**0.5
    return (F.softmax(scores, dim=1) * memory).sum(1)


def scores_without_features(model, query, memory):
    weights = (memory * query[:, None]).sum(-1).softmax(-1)
    return (weights.unsqueeze(-1) * memory).sum(1)


def heads(model, query, memory):
    memory = memory.unflatten(-1, (2, 3))
    scores = (memory * query.unflatten(-1, (2, 3)).unsqueeze(1)).sum(-1, keepdim=True)
    return (scores.softmax(1) * memory).sum(1).flatten(1)


def heads_by_einsum(model, query, memory):
    memory = memory.unflatten(-1, (2, 3))
    weights = torch.einsum("bthd,bhd->bth", memory, query.view(-1, 2, 3)).softmax(1)
    return torch.einsum("bth,bthd->bhd", weights, memory).flatten(1)


def projected(model, query, memory):
    keys = model.key(memory).tanh()[..., :WIDTH]
    return ((keys * query.unsqueeze(1)).sum(2, keepdim=True).softmax(1) * memory).sum(1)


def mean_pooling(model, query, memory):
    return torch.tanh(memory * query.unsqueeze(1)).mean(1) + memory.mean(1)


def other_pooling(model, query, memory):
    mixed = memory * query.unsqueeze(1)
    return mixed.amax(1) + mixed.logsumexp(1) + (mixed.log_softmax(1) * memory).sum(1)


def two_hops(model, query, memory):
    return dot_product(model, query + additive(model, query, memory), memory)


def keys_and_values(model, query, memory):
    scores = memory["keys"] @ query[:, :4].unsqueeze(-1)
    return (scores.softmax(1) * memory["values"]).sum(1) * memory["gate"]


def two_memories(model, query, memory):
    return additive(model, query, memory[0]) - dot_product(model, query, memory[1])


ONE_MEMORY = [
    additive,
    dot_product,
    scores_without_features,
    heads,
    heads_by_einsum,
    projected,
    mean_pooling,
    other_pooling,
    two_hops,
]


def memory_for(attend, lengths):
    memory = ragged(WIDTH, lengths=lengths)
    if attend is keys_and_values:
        keys = ragged(4, lengths=lengths)
        return {"keys": keys, "values": memory, "gate": randn(len(lengths), WIDTH)}
    return (memory, ragged(WIDTH, lengths=lengths[::-1])) if attend is two_memories else memory


def densely(step, xs, init, **options):
    def dense_step(x, state, static):
        dense = map_leaves(lambda m: m[0][None] if isinstance(m, up.Ragged) else m, static)
        return step(x, state, dense)

    return one_at_a_time(dense_step, xs, init, **options)


def check(step, memory, backend, lengths=LENGTHS, **options):
    xs, init = ragged(WIDTH, lengths=lengths), randn(len(lengths), WIDTH)
    options |= {"static": memory, "backend": backend, "reference": densely}
    return assert_matches_reference(step, xs, init, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("attend", [*ONE_MEMORY, keys_and_values, two_memories])
def test_attention_matches_one_dense_memory_at_a_time(attend, backend):
    step, rng = Decoder(attend), random.Random(attend.__name__)
    check(step, memory_for(attend, MEMORIES), backend)
    for batch in (1, 3, 8):
        lengths = [rng.randint(1, 4), *rng.choices(range(5), k=batch - 1)]
        memory = memory_for(attend, rng.choices(range(1, 12), k=batch))
        check(step, memory, backend, lengths, reverse=batch == 3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("attend", [additive, heads, projected, keys_and_values, two_memories])
@pytest.mark.parametrize("lengths", [WITH_EMPTIES, (0,) * BATCH], ids=["some", "all"])
def test_memories_may_be_empty(attend, lengths, backend):
    check(Decoder(attend), memory_for(attend, lengths), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_memory_of_ids_can_be_embedded_and_masked(backend):
    table = randn(5, WIDTH)

    def step(x, h, ids):
        memory = F.embedding(ids, table)
        scores = (memory * h.unsqueeze(1)).sum(2).masked_fill(ids == 0, -1e9)
        h = torch.tanh(x + (scores.softmax(1).unsqueeze(2) * memory).sum(1))
        return h, h

    ids = up.Ragged.from_lengths(torch.randint(5, (sum(MEMORIES),)), MEMORIES)
    check(step, ids, backend, weights=table)


@pytest.mark.parametrize("backend", BACKENDS)
def test_single_precision_with_large_scores_and_a_frozen_memory(backend):
    step, dtype = Decoder(dot_product).float(), torch.float32
    memory = ragged(WIDTH, lengths=MEMORIES, dtype=dtype).detach()
    xs, init = ragged(WIDTH, dtype=dtype), randn(BATCH, WIDTH, dtype=dtype)
    options = {"backend": backend, "reference": densely}
    assert_matches_reference(step, xs, init, static=memory, **options)
    with torch.no_grad():
        assert_matches_reference(step, xs[:, :1], init, static=1000 * memory, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_second_derivatives_reach_the_memory(backend):
    step, memory = Decoder(additive), ragged(WIDTH, lengths=MEMORIES)
    arguments = step, ragged(WIDTH), randn(BATCH, WIDTH)

    def second(final):
        (first,) = torch.autograd.grad(final.sum(), memory.values, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [memory.values, step.query.weight])

    found = second(up.scan(*arguments, static=memory, backend=backend)[1])
    torch.testing.assert_close(found, second(densely(*arguments, static=memory)[1]))


@pytest.mark.filterwarnings("ignore:.*compiled again.*__defaults__")
@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("first", [(1, 1), (0, 0), (WIDTH, WIDTH)], ids=str)
def test_a_new_memory_length_never_calls_the_step_again(first, backend, capsys):
    # The default gives each case a step of its own, which is recorded on `first`.
    def step(x, h, memory, case=(first, backend)):
        print("called")
        mixed = torch.tanh(memory + h.unsqueeze(1))
        h = x + (mixed.softmax(1) * memory).sum(1) + mixed.mean(1).nan_to_num()
        return h, h

    def run(lengths):
        xs, init = ragged(WIDTH, lengths=[2] * len(lengths)), randn(len(lengths), WIDTH)
        static = ragged(WIDTH, lengths=lengths)
        final = up.scan(step, xs, init, static=static, backend=backend)[1]
        final.sum().backward()
        calls = capsys.readouterr().out.count("called")
        torch.testing.assert_close(final, densely(step, xs, init, static=static)[1])
        capsys.readouterr()
        return calls

    assert run(first) > 0
    assert [run(lengths) for lengths in [(3, 7), (1,), (40, 0, 2), (WIDTH, 1)]] == [0] * 4


def test_a_projection_of_the_memory_runs_once_a_call():
    memory = ragged(WIDTH, lengths=MEMORIES)
    report = up.explain(Decoder(projected), ragged(WIDTH), randn(BATCH, WIDTH), static=memory)
    assert report.backend == "native"
    forward = str(report).partition("backward")[0]
    lines = dict(line.strip().split(":", 1) for line in forward.splitlines() if ":" in line)
    assert "matmul" in lines["once a call"] and "tanh" in lines["once a call"]
    assert f"[{WIDTH}, 7]" not in lines["in the loop"]


def with_coverage(x, state, memory):
    h, coverage = state
    weights = ((memory * h.unsqueeze(1)).sum(2) - coverage).softmax(1)
    h = torch.tanh(x + (weights.unsqueeze(2) * memory).sum(1))
    return {"h": h, "weights": weights}, (h, coverage + weights)


def with_weights_as_y(x, h, memory):
    y, (h, _) = with_coverage(x, (h, 0), memory)
    return y, h


def with_a_growing_past(x, past, memory):
    past = torch.cat([past, x.unsqueeze(1)], dim=1)
    return ((past * x.unsqueeze(1)).softmax(1) * past).sum(1) + memory.sum(1), past


def with_ragged_results(step, xs, init, *, static, reverse=False):
    """A loop over dense sequences, whose results get back the ragged axis that they would have."""
    ys, finals = [], []
    for row, tokens in enumerate(xs):
        state, memory = map_leaves(lambda leaf, row=row: leaf[row][None], (init, static))
        outputs = []
        for x in tokens.flip(0) if reverse else tokens:
            y, state = step(x[None], state, memory)
            outputs.append(y)
        ys += outputs[::-1] if reverse else outputs
        finals.append(state)

    def joined(*rows):
        if len({row.shape for row in rows}) == 1:
            return torch.cat(rows)
        return up.Ragged.from_list([row[0] for row in rows])

    ys = map_leaves(lambda *rows: up.Ragged.from_lengths(joined(*rows), xs.lengths), *ys)
    return ys, map_leaves(joined, *finals)


def check_ragged_results(step, backend, reverse=False):
    init = {
        with_coverage: (randn(BATCH, WIDTH), ragged(lengths=WITH_EMPTIES)),
        with_weights_as_y: randn(BATCH, WIDTH),
        with_a_growing_past: ragged(WIDTH, lengths=WITH_EMPTIES[::-1]),
    }[step]
    options = {"static": ragged(WIDTH, lengths=WITH_EMPTIES), "reverse": reverse}
    xs = ragged(WIDTH)
    found = assert_matches_reference(
        step, xs, init, backend=backend, reference=with_ragged_results, **options
    )
    results = found, with_ragged_results(step, xs, init, **options)
    ours, theirs = map_leaves(lambda leaf: (leaf * 0).tolist(), results)
    assert ours == theirs, "the inner lengths differ"


RAGGED_RESULTS = [with_coverage, with_weights_as_y, with_a_growing_past]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("step", RAGGED_RESULTS)
def test_the_state_and_y_may_be_ragged_on_eager(step, reverse):
    check_ragged_results(step, "eager", reverse)


@pytest.mark.parametrize("step", [with_coverage, with_weights_as_y])
def test_a_ragged_state_or_y_along_the_static_is_native(step):
    check_ragged_results(step, "native")


def test_auto_runs_any_other_ragged_state_eagerly_and_says_so_once():
    with pytest.warns(up.FallbackWarning, match="with_a_growing_past"):
        check_ragged_results(with_a_growing_past, "auto")
    check_ragged_results(with_a_growing_past, "auto")  # a second warning would be an error
    with pytest.raises(up.CompileError, match="eager"):
        check_ragged_results(with_a_growing_past, "native")


@pytest.mark.parametrize("backend", BACKENDS)
def test_without_tokens_y_still_has_its_shape(backend):
    xs, init = ragged(WIDTH, lengths=[0, 0]), randn(2, WIDTH)
    memory = ragged(WIDTH, lengths=[3, 0])
    ys, final = up.scan(with_weights_as_y, xs, init, static=memory, backend=backend)
    assert ys["h"].shape == (2, None, WIDTH) and ys["weights"].shape == (2, None, None)
    assert ys["weights"].tolist() == [[], []] and torch.equal(final, init)


def test_a_memory_for_another_batch_is_refused():
    memory = ragged(WIDTH, lengths=[1, 2, 3])
    with pytest.raises(ValueError, match=rf"(?s)static.*\b3\b.*\b{BATCH}\b"):
        up.scan(Decoder(additive), ragged(WIDTH), randn(BATCH, WIDTH), static=memory)


@pytest.mark.parametrize("backend", COMPILED)
def test_softmax_takes_its_dtype_by_position(backend):
    def step(x, h, memory):
        return (memory * x.unsqueeze(1)).softmax(1, torch.float64).amax(1), h

    xs, memory = ragged(2, lengths=[2]).float(), ragged(2, lengths=[3]).float()
    assert up.scan(step, xs, None, static=memory, backend=backend)[0].dtype == torch.float64


@pytest.mark.parametrize("backend", BACKENDS)
def test_positions_that_are_all_minus_infinity_share_the_gradient_of_their_maximum(backend):
    scores = torch.tensor([-torch.inf] * 2 + [1.0, 3.0, 2.0], requires_grad=True)
    memory, xs = up.Ragged.from_lengths(scores, [2, 3]), torch.zeros(2, 1)
    ys, _ = up.scan(lambda x, h, m: (m.amax(1) + x, h), xs, None, static=memory, backend=backend)
    assert ys.tolist() == [[-torch.inf], [3]]
    assert torch.autograd.grad(ys.sum(), scores)[0].tolist() == [0.5, 0.5, 0, 1, 0]
