from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import unpadded as up
from unpadded import Ragged
from unpadded.nn import Recurrent, SLSTMCell


class Counter(nn.Module):
    """Adds 1 to both tensors of its state, so that a result shows what was done to each."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.hidden_size = hidden_size

    def init_state(self, batch, dtype):
        return {key: torch.zeros(batch, self.hidden_size, dtype=dtype) for key in "hc"}

    def forward(self, x, state):
        h = state["h"] + 1
        return h, {"c": state["c"] + 1, "h": h}


class Difference(nn.Module):
    """Its state has the width of its input, and its output is twice as wide."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.input_size, self.output_size = input_size, 2 * input_size

    def init_state(self, batch, dtype):
        return torch.zeros(batch, self.input_size, dtype=dtype)

    def forward(self, x, previous):
        return torch.cat([x, x - previous], 1), x


class Reader(nn.Module):
    def __init__(self, tokens, hidden_size):
        super().__init__()
        self.embed = nn.Embedding(tokens, hidden_size)

    def init_state(self, batch, dtype):
        return torch.zeros(batch, self.embed.embedding_dim, dtype=dtype)

    def forward(self, token, total):
        return (total + self.embed(token),) * 2


@pytest.fixture
def staged(monkeypatch):
    """Compiles each step, without the cost of machine code for it."""
    monkeypatch.setenv("UNPADDED_BACKEND", "torch")


def with_weights_of(builtin, cell_type, **options):
    layer = Recurrent(cell_type, 4, 5, builtin.num_layers, **options)
    for cell, weights in zip(layer.cells, builtin.all_weights, strict=True):
        cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = weights
    return layer


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_torchs_cells_make_torchs_layers(name, staged):
    builtin = getattr(nn, name)(4, 5, 2, bidirectional=True)
    layer = with_weights_of(builtin, getattr(nn, f"{name}Cell"), bidirectional=True)
    x = torch.randn(4, 3, 4)
    for given in (x, x[:, 0], up.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)):
        hx = builtin(given)[1]
        assert_close(layer(given), builtin(given))
        assert_close(layer(given, hx), builtin(given, hx))
    weights = list(builtin.parameters())
    assert_close(*(torch.autograd.grad(f(x)[0].sum(), weights) for f in (layer, builtin)))


def test_final_state_continues_the_sequences(staged):
    layer = Recurrent(partial(SLSTMCell, num_heads=2), 4, 6, 2)
    xs, state, pieces = Ragged.from_lengths(torch.randn(7, 4), [5, 0, 2]), None, []
    for chunk in xs.chunks(2):
        output, state = layer(chunk, state)
        pieces.append(output)
    whole, final = layer(xs)
    assert_close((torch.cat(pieces, 1).values, state), (whole.values, final))
    assert final.n.shape == (2, 3, 6)


def test_states_of_different_shapes_come_as_a_list(staged):
    layer, x = Recurrent(Difference, 1, 1, 2), torch.tensor([[[1.0]], [[3.0]]])
    output, state = layer(x)
    assert layer.output_size == 4 and output[1].tolist() == [[3, 2, 2, 1]]
    assert [part.tolist() for part in state] == [[[3]], [[3, 2]]]
    assert_close(layer(x[1:], layer(x[:1])[1])[0], output[1:])
    with pytest.raises(ValueError, match=r"Expected hx\[0\] size \(1, 1\), got \[1, 2\]"):
        layer(x, state[::-1])


def test_cell_may_read_token_ids(staged):
    layer, ids = Recurrent(Reader, 9, 3, batch_first=True), torch.tensor([[1, 2], [3, 99]])
    table = layer.cells[0].embed.weight
    assert_close(layer(ids, lengths=[2, 1])[1][0], torch.stack([table[1] + table[2], table[3]]))


def test_recurrent_dropout_keeps_one_mask_for_each_sequence():
    layer, x = Recurrent(Counter, 1, 50, recurrent_dropout=0.5), torch.zeros(4, 20, 1)
    output, state = layer(x)
    kept = output[-1] > 1
    assert torch.equal(output, torch.where(kept, torch.tensor([1.0, 3, 7, 15])[:, None, None], 1))
    assert 0.4 < kept.float().mean() < 0.6 and len(kept.unique(dim=0)) == 20
    assert (state["c"] == 4).all()
    assert not torch.equal(layer(x)[0], output)
    assert (layer.eval()(x)[0][-1] == 4).all()


class OwnGRUCell(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(x, h) * 1


def normalized_gru_cell(*sizes):
    return nn.utils.parametrizations.weight_norm(nn.GRUCell(*sizes), "weight_hh")


@pytest.mark.parametrize("cell_type", [nn.GRUCell, OwnGRUCell, normalized_gru_cell])
def test_recurrent_dropout_keeps_any_gru_bounded(cell_type):
    layer, x = Recurrent(cell_type, 4, 16, recurrent_dropout=0.5), torch.randn(100, 2, 4)
    output = layer(x)[0]
    assert output.abs().max() <= 1
    assert not torch.allclose(output, layer.eval()(x)[0], atol=1e-3)


def test_recurrent_dropout_spares_what_a_gru_carries():
    builtin, x, h0 = nn.GRU(4, 5), torch.randn(6, 2, 4), torch.randn(1, 2, 5)
    output = with_weights_of(builtin, nn.GRUCell, recurrent_dropout=1.0)(x, h0)
    nn.init.zeros_(builtin.weight_hh_l0)
    assert_close(output, builtin(x, h0))


def test_zoneout_keeps_whole_units_at_random():
    output, state = Recurrent(Counter, 1, 50, zoneout=0.25)(torch.zeros(10, 20, 1))
    moves = output.diff(dim=0)
    assert moves.unique().tolist() == [0, 1] and 0.72 < moves.mean() < 0.78
    assert not torch.equal(moves[0], moves[1]) and not torch.equal(moves[:, 0], moves[:, 1])
    assert torch.equal(state["h"], state["c"]) and torch.equal(state["h"][0], output[-1])


def test_zoneout_takes_the_expectation_in_evaluation():
    output, _ = Recurrent(Counter, 1, 1, zoneout=0.25).eval()(torch.zeros(3, 1))
    assert output.flatten().tolist() == [0.75, 1.5, 2.25]


def test_gradients_follow_the_noise_of_the_forward_pass():
    layer = Recurrent(nn.LSTMCell, 2, 3, recurrent_dropout=0.3, zoneout=0.3).double()

    def seeded(tokens):
        torch.manual_seed(0)
        return layer(Ragged.from_lengths(tokens, [3, 0, 2]))[0].values

    tokens = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(seeded, tokens)


def test_dropout_acts_between_layers_in_training_only(staged):
    builtin, x = nn.GRU(4, 5, 2, dropout=1.0), torch.randn(3, 2, 4)
    layer = with_weights_of(builtin, nn.GRUCell, dropout=1.0)
    assert_close(layer(x), builtin(x))
    assert_close(layer.eval()(x), builtin.eval()(x))
    with pytest.warns(UserWarning, match="does nothing with num_layers=1"):
        Recurrent(nn.GRUCell, 4, 5, dropout=0.5)


def test_autocast_keeps_the_precision_of_the_weights(staged):
    layer, x = Recurrent(nn.GRUCell, 4, 5), torch.randn(3, 2, 4).bfloat16()
    with torch.autocast("cpu"):
        result = layer(x)
    assert_close(result, layer(x.float()))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: Recurrent(nn.GRUCell(4, 5), 4, 5), TypeError, "pass the class"),
        (lambda: Recurrent(nn.LSTM, 4, 5), TypeError, "LSTM is not a cell"),
        (lambda: Recurrent(nn.GRUCell, 4, 5, 0), ValueError, "num_layers"),
        (lambda: Recurrent(nn.GRUCell, 4, 5, zoneout=1.5), ValueError, "zoneout must be"),
        (lambda: Recurrent(nn.GRUCell, 4, 5)(torch.ones(3, 6)), ValueError, "Expected 4, got 6"),
        (
            lambda: Recurrent(nn.GRUCell, 4, 5)(torch.ones(3, 2, 4), torch.ones(2, 5)),
            ValueError,
            r"Expected hx size \(1, 2, 5\)",
        ),
    ],
)
def test_faults_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
