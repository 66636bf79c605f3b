"""A scan in pieces, by `chunks` or by `checkpoint`, gives the result of one pass."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from reference import (
    BACKENDS,
    LENGTHS,
    assert_matches_reference,
    map_leaves,
    one_at_a_time,
    ragged,
    randn,
)

BATCH, WIDTH = len(LENGTHS), 4
every_backend = pytest.mark.parametrize("backend", BACKENDS)


class Cell(nn.Module):
    """An LSTM that counts its steps, and reads a row and a memory if it has them."""

    def __init__(self):
        super().__init__()
        self.lstm, self.scale = nn.LSTMCell(WIDTH, WIDTH).double(), 0.5

    def forward(self, x, state, static=None):
        if static is not None:
            bias, memory = static
            x = x + bias + ((memory * state["h"].unsqueeze(1)).softmax(1) * memory).sum(1)
        h, c = self.lstm(x * self.scale, (state["h"], state["c"]))
        return (h, state["count"]), {"h": h, "c": c, "count": state["count"] + 1}


def random_state(batch=BATCH):
    return {"h": randn(batch, WIDTH), "c": randn(batch, WIDTH), "count": torch.arange(batch)}


def random_lengths(seed):
    rng = random.Random(seed)
    return [*rng.choices(range(12), k=rng.randint(0, 6)), rng.randint(1, 12)]


def in_one_pass(step, xs, init, *, checkpoint=None, **options):
    def dense_step(x, state, *static):
        dense = map_leaves(lambda m: m[0][None] if isinstance(m, up.Ragged) else m, static)
        return step(x, state, *dense)

    return one_at_a_time(dense_step, xs, init, **options)


def in_chunks(step, xs, state, steps, *, reverse=False, **options):
    pieces, order = [], -1 if reverse else 1
    for chunk in xs.chunks(steps)[::order]:
        ys, state = up.scan(step, chunk, state, reverse=reverse, **options)
        pieces.append(ys)
    return map_leaves(lambda *parts: torch.cat(parts, dim=1), *pieces[::order]), state


def gradients(result, inputs, **options):
    (hs, _), final = result
    return torch.autograd.grad(hs.sin().sum() + final["c"].square().sum(), inputs, **options)


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_chunks_with_the_state_carried_across_are_one_pass(seed, backend):
    lengths, cell, reverse = random_lengths(seed), Cell(), seed % 2 == 1
    xs, init = ragged(WIDTH, lengths=lengths), random_state(len(lengths))
    inputs = [xs.values, init["h"], *cell.parameters()]
    wanted = in_one_pass(cell, xs, init, reverse=reverse)
    wanted_gradients = gradients(wanted, inputs)
    for steps in (1, 3, 20):
        found = in_chunks(cell, xs, init, steps, reverse=reverse, backend=backend)
        torch.testing.assert_close(found[0][0].values, wanted[0][0].values)
        assert torch.equal(found[0][1], wanted[0][1])
        torch.testing.assert_close(found[1], wanted[1])
        torch.testing.assert_close(gradients(found, inputs), wanted_gradients)


@every_backend
def test_truncated_backpropagation_stops_at_each_chunk(backend):
    cell, xs, init = Cell(), ragged(WIDTH), random_state()

    def train(scan):
        state, found = init, []
        for chunk in xs.chunks(3):
            result = scan(cell, chunk, map_leaves(torch.detach, state))
            found.append(gradients(result, [xs.values, *cell.parameters()], retain_graph=True))
            state = result[1]
        return found

    found = train(lambda *arguments: up.scan(*arguments, backend=backend))
    torch.testing.assert_close(found, train(in_one_pass))
    assert found[1][0][: LENGTHS[0]].count_nonzero() == 0


@every_backend
def test_chunks_of_nested_input_carry_a_nested_state(backend):
    cell, init, sentences = Cell(), random_state(), ragged(WIDTH)
    state, documents = init, up.Ragged.from_lengths(sentences, [4, 0, BATCH - 4])
    for chunk in documents.chunks(2):
        _, state = up.scan(cell, chunk, state, backend=backend)
    final = map_leaves(lambda leaf: leaf.values, state)
    torch.testing.assert_close(final, in_one_pass(cell, sentences, init)[1])


@every_backend
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("has_static", [False, True])
def test_checkpoints_change_no_value_and_no_gradient(has_static, reverse, backend):
    for checkpoint in (1, 2, 3, 7, 100):
        lengths = LENGTHS if checkpoint == 7 else random_lengths(checkpoint)
        xs, init = ragged(WIDTH, lengths=lengths), random_state(len(lengths))
        static = randn(len(lengths), WIDTH), ragged(WIDTH, lengths=lengths[::-1])
        options = {"checkpoint": checkpoint, "reverse": reverse, "reference": in_one_pass}
        options["static"] = static if has_static else None
        assert_matches_reference(Cell(), xs, init, backend=backend, **options)


@every_backend
def test_checkpoints_take_dense_input_and_no_gradients(backend):
    options = {"checkpoint": 2, "backend": backend, "reference": in_one_pass}
    assert_matches_reference(Cell(), randn(3, 5, WIDTH), random_state(3), **options)
    with torch.no_grad():
        assert_matches_reference(Cell(), ragged(WIDTH), random_state(), **options)


@every_backend
def test_checkpoints_take_nested_input_and_no_tokens(backend):
    def without(*arguments, checkpoint):
        return up.scan(*arguments, backend="eager")

    options = {"checkpoint": 2, "backend": backend, "reference": without}
    for lengths in (LENGTHS, [0] * BATCH):
        documents = up.Ragged.from_lengths(ragged(WIDTH, lengths=lengths), [0, 3, 7])
        (hs, _), _ = assert_matches_reference(Cell(), documents, random_state(), **options)
        assert hs.values.lengths.tolist() == list(lengths)


def test_checkpoints_work_along_an_outer_level():
    def step(sentences, h):
        h = torch.tanh((sentences * h.unsqueeze(1)).sum(1) + h)
        return h, h

    def without(*arguments, checkpoint, level):
        return up.scan(*arguments, level=level, backend="eager")

    documents = up.Ragged.from_lengths(ragged(WIDTH), [3, 0, 7])
    options = {"level": 0, "checkpoint": 2, "backend": "eager", "reference": without}
    assert_matches_reference(step, documents, randn(3, WIDTH), **options)


@every_backend
def test_checkpoints_save_one_state_in_so_many(backend):
    def step(x, matrix):
        matrix = torch.tanh(matrix @ mix + x.unsqueeze(1) * x.unsqueeze(2))
        return matrix.sum(1), matrix

    def saved_bytes(checkpoint, lengths=(64, 50)):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        xs, init = ragged(32, lengths=lengths), randn(len(lengths), 32, 32)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            up.scan(step, xs, init, checkpoint=checkpoint, backend=backend)
        return sum(storage.nbytes() for storage in storages.values())

    mix = randn(32, 32)
    assert saved_bytes(16) < saved_bytes(None) / 5
    assert saved_bytes(4, [80, *[1] * 20]) < 1.5 * saved_bytes(4, [5] * 20)


@every_backend
def test_checkpoints_allow_a_second_backward_and_a_second_derivative(backend):
    cell, xs, init = Cell(), ragged(WIDTH), random_state()
    inputs = [xs.values, init["c"], cell.lstm.weight_hh]

    def derivatives(result):
        once = gradients(result, inputs, retain_graph=True)
        again = gradients(result, inputs, create_graph=True)
        return once, again, torch.autograd.grad(sum(g.square().sum() for g in again), inputs)

    found = derivatives(up.scan(cell, xs, init, checkpoint=3, backend=backend))
    torch.testing.assert_close(found, derivatives(in_one_pass(cell, xs, init)))


@every_backend
@pytest.mark.parametrize("reverse", [False, True])
def test_recomputation_reuses_the_noise(reverse, backend):
    def step(x, h):
        mask = F.dropout(torch.ones_like(h), 0.3)
        h = torch.tanh(x + h.roll(1, 1) * mask)
        return (h, mask), h

    xs, init = ragged(WIDTH), randn(BATCH, WIDTH)
    (hs, masks), _ = up.scan(step, xs, init, checkpoint=2, reverse=reverse, backend=backend)
    wanted, _ = one_at_a_time(
        lambda x, h: (torch.tanh(x[0] + h.roll(1, 1) * x[1]),) * 2,
        (xs, masks.detach()),
        init,
        reverse=reverse,
    )
    torch.testing.assert_close(hs.values, wanted.values)
    assert not torch.equal(masks[2][:4], masks[2][2:6]), "the pieces drew the same noise"
    torch.manual_seed(5)
    before = torch.get_rng_state()
    found = (torch.autograd.grad(ys.sin().sum(), [xs.values, init]) for ys in (hs, wanted))
    torch.testing.assert_close(*found)
    assert torch.equal(torch.get_rng_state(), before)


@every_backend
@pytest.mark.parametrize("change", ["a Python value", "a weight"])
def test_recomputation_is_right_or_raises_after_a_change(change, backend):
    cell, xs, init = Cell(), ragged(WIDTH), random_state()
    wanted = gradients(in_one_pass(cell, xs, init), xs.values)
    result = up.scan(cell, xs, init, checkpoint=2, backend=backend)
    if change == "a weight":
        nn.init.normal_(cell.lstm.weight_hh)
    else:
        cell.scale = 2.0
    try:
        found = gradients(result, xs.values)
    except RuntimeError as error:
        assert any(word in str(error) for word in ("changed", "modified"))
    else:
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("checkpoint", [0, -2, 1.5, True])
def test_a_checkpoint_must_be_a_positive_integer(checkpoint):
    with pytest.raises((TypeError, ValueError), match=rf"checkpoint.*{checkpoint}"):
        up.scan(Cell(), ragged(WIDTH), random_state(), checkpoint=checkpoint)
