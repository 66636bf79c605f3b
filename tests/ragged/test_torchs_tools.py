"""Reentrant checkpoints, `DataParallel`, torchinfo, and taking the place of torch's own code."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import unpadded as up
from unpadded import Ragged
from unpadded.ragged import rnn_utils

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
LENGTHS = [3, 0, 2]


def cut(tokens):
    return Ragged.from_lengths(tokens, LENGTHS)


@pytest.mark.parametrize(
    "call",
    [
        lambda run, f, x: run(f, cut(x)),
        lambda run, f, x: run(lambda r: f(r).sum(1), cut(x)),
        lambda run, f, x: run(lambda batch: {"y": [f(batch["x"])]}, {"x": cut(x)})["y"][0],
        lambda run, f, x: run(lambda r: f(r), cut(x.detach())),
        lambda run, f, x: run(lambda tokens: f(cut(tokens)), x),
        lambda run, f, x: run(lambda r, w: (r * w, w.sum()), cut(x), f.bias)[0],
    ],
    ids=["both", "argument", "in a dict", "only weights", "result", "beside a tensor"],
)
def test_reentrant_checkpoint_refuses_to_lose_gradients(call):
    linear, x = nn.Linear(2, 2), torch.randn(5, 2, requires_grad=True)
    want = call(lambda f, *args: f(*args), linear, x).sum()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        call(lambda *args: checkpoint(*args, use_reentrant=True), linear, x)
    with torch.no_grad():
        assert call(lambda *args: checkpoint(*args, use_reentrant=True), linear, x).sum() == want
    got = call(lambda *args: checkpoint(*args, use_reentrant=False), linear, x).sum()
    assert_close(*(torch.autograd.grad(loss, linear.bias) for loss in (got, want)))


@pytest.mark.parametrize(
    "call",
    [
        lambda run, f, x, w: run(lambda tokens: f(cut(tokens)).sum(1), x),
        lambda run, f, x, w: run(lambda r, w: f(r * w).sum(1), cut(x * 2), w),
        lambda run, f, x, w: f(run(torch.tanh, cut(x.detach()))),
        lambda run, f, x, w: run(lambda r, w: (r, r > 0, f(w)), cut(x.detach()), w)[2],
    ],
    ids=["inside", "beside a tensor", "nothing to train", "handed back"],
)
def test_reentrant_checkpoint_works_where_nothing_is_lost(call):
    def gradients(run):
        torch.manual_seed(0)
        linear, x, w = nn.Linear(2, 2), *(torch.randn(n, 2, requires_grad=True) for n in (5, 1))
        call(run, linear, x, w).sum().backward()
        return x.grad, w.grad, linear.weight.grad

    got = gradients(lambda *args: checkpoint(*args, use_reentrant=True))
    assert_close(got, gradients(lambda f, *args: f(*args)))


def test_data_parallel_runs_on_one_device_and_refuses_more():
    xs, model = cut(torch.randn(5, 2)), nn.DataParallel(nn.Identity())
    assert model(xs) is xs
    model.device_ids, model.dim = [0, 1], 0  # nothing reaches them
    with pytest.raises(TypeError, match=r"cannot share a Ragged.*DistributedDataParallel"):
        model(input={"x": xs})
    with pytest.raises(TypeError, match="cannot join"):
        model.gather([(xs,), (xs,)], 0)
    assert model.scatter((1,), {}, [0, 1]) == (((1,), (1,)), ({}, {}))


class Encoder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, padded):
        return self.layer(Ragged.from_padded(padded, LENGTHS))[0].sum(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")  # it puts a hook on each cell
@pytest.mark.parametrize("build", [up.nn.LSTM, lambda *sizes: up.nn.Recurrent(nn.GRUCell, *sizes)])
def test_torchinfo(build):
    summary, layer = pytest.importorskip("torchinfo").summary, build(2, 4)
    count = sum(weight.numel() for weight in layer.parameters())
    for model, shape in ((layer, [3, 3, 4]), (Encoder(layer), [5, 4])):
        found = summary(model, input_data=torch.randn(3, 3, 2), verbose=0)
        own = next(row for row in found.summary_list if row.module is layer)
        assert (own.output_size, found.total_params) == (shape, count)
    with pytest.raises(TypeError, match=r"torchinfo needs a size.*to_padded"):
        summary(layer, input_data=[cut(torch.randn(5, 2))])


def use_every_utility(sequences):
    packed, lengths = rnn.pack_sequence(sequences, enforce_sorted=False), torch.tensor([1, 3, 2])
    padded = rnn.pad_sequence(sequences)
    return [
        rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False),
        rnn.pad_packed_sequence(nn.RNN(2, 2, bias=False).requires_grad_(False)(packed)[0])[1],
        rnn.pad_packed_sequence(rnn.PackedSequence(*packed[:3])),
        rnn.unpack_sequence(packed),
        rnn.unpad_sequence(padded, lengths),
    ]


@pytest.mark.parametrize("names", [rnn_utils.__all__, *zip(rnn_utils.__all__)], ids=str)
def test_utilities_can_take_the_place_of_torchs(names, monkeypatch):
    sequences = [torch.randn(steps, 2) for steps in (1, 3, 2)]
    want = use_every_utility(sequences)
    for name in names:
        monkeypatch.setattr(rnn, name, getattr(up, name))
    assert_close(use_every_utility(sequences), want)


X, H = torch.zeros(2, 2, 3), torch.zeros(1, 2, 4)
UTILITY_FAULTS = [
    ("pad_sequence", [[X], False, 0.0, "top"], "Expected padding_side to be one of left or right"),
    ("pack_sequence", [[X[:1], X]], "You can pass `enforce_sorted=False`"),
    ("pack_sequence", [[X[:0]]], "Cannot pack empty tensors"),
    ("pack_padded_sequence", [X, torch.ones(2, 1).long()], "should be a 1D CPU int64 tensor"),
    ("pad_packed_sequence", [rnn.PackedSequence(X[:0], torch.arange(0))], "can not be empty"),
]
LAYER_FAULTS = [
    ("GRU", [X.double()], r"Convert input: input\.to\(.*\), or convert model: model\.to\(.*\)"),
    ("RNN", [X[None]], "RNN: Expected input to be 2D or 3D, got 4D tensor instead"),
    ("GRU", [X, H[0]], "For batched 3-D input, hx should also be 3-D but got 2-D tensor"),
    ("LSTM", [X[0], (H, H)], re.escape("hx and cx should also be 2-D but got (3-D, 3-D) tensors")),
    ("GRU", [X, H.to("meta")], "Input and hidden tensors are not at the same device"),
    ("GRU", [rnn.pack_sequence([X])], "input must have 2 dimensions, got 3"),
]


@pytest.mark.parametrize(("name", "arguments", "phrase"), UTILITY_FAULTS + LAYER_FAULTS)
def test_errors_keep_torchs_phrase_and_type(name, arguments, phrase):
    def call(utilities, layers):
        is_layer = name.isupper()
        (getattr(layers, name)(3, 4) if is_layer else getattr(utilities, name))(*arguments)

    with pytest.raises((RuntimeError, ValueError), match=phrase) as torchs:
        call(rnn, nn)
    with pytest.raises(torchs.type, match=phrase):
        call(up, up.nn)
