"""The layers as modules: saving, copying, and replacing weights."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import unpadded as up

X = torch.linspace(-1, 1, 24).view(3, 2, 4)


def old_weight_norm(layer, name):
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(layer, name)


def pruned(layer, name):
    return prune.l1_unstructured(layer, name, 0.5)


def twins():
    ours, theirs = up.nn.LSTM(4, 5), nn.LSTM(4, 5)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RNN", (4, 5, 2, "relu", False, True, 0.5, True)),
        ("GRU", (4, 5, 3)),
        ("LSTM", (4, 5, 2, True, False, 0.1, True, 3)),
    ],
)
def test_one_seed_gives_torchs_layer(name, arguments):
    layers = []
    for library in (up.nn, nn):
        torch.manual_seed(1)
        layers.append(getattr(library, name)(*arguments))
    ours, theirs = layers
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [up.nn.LSTM, lambda *sizes: up.nn.Recurrent(nn.GRUCell, *sizes)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copy_of_a_used_layer_has_its_own_weights(make, clone):
    layer = make(4, 5)
    expected = layer(X)
    twin = clone(layer)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    assert type(twin) is type(layer) and not layer(X)[0].any()
    assert_close(twin(X), expected)


@pytest.mark.parametrize("wrap", [old_weight_norm, parametrizations.weight_norm, pruned])
def test_derived_weights_train_as_in_torch(wrap):
    layers = [wrap(layer, "weight_hh_l0") for layer in twins()]
    for layer in layers:
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(X)[0].sum().backward()
            optimizer.step()
    assert_close(*(layer.state_dict() for layer in layers))


def test_reassigned_weights_are_used():
    ours, theirs = twins()
    ours(X)
    ours.weight_ih_l0 = theirs.weight_ih_l0 = nn.Parameter(torch.randn(20, 4))
    ours.bias_hh_l0.data = theirs.bias_hh_l0.data = torch.randn(20)
    raw, gradients = torch.randn(20, 5, requires_grad=True), []
    for layer in (ours, theirs):
        del layer.weight_hh_l0
        layer.weight_hh_l0 = raw * 0.5  # as DropConnect does
        gradients.append(torch.autograd.grad(layer(X)[0].sum(), [raw, layer.weight_ih_l0]))
    assert_close(*gradients)


def test_functional_call_uses_the_given_weights():
    layer, other = up.nn.LSTM(4, 5), nn.LSTM(4, 5)
    before, weights = layer(X), dict(other.named_parameters())
    assert_close(torch.func.functional_call(layer, weights, X), other(X))
    found = torch.func.grad(lambda w: torch.func.functional_call(layer, w, X)[0].sum())(weights)
    other(X)[0].sum().backward()
    assert_close(found, {name: weight.grad for name, weight in weights.items()})
    assert_close(layer(X), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_traced_layer_runs_on_other_shapes():
    ours, theirs = twins()
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(ours, X), saved)
    longer = torch.randn(6, 3, 4)
    assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(longer), theirs(longer))


@pytest.mark.parametrize("make", [up.nn.LSTM, lambda *sizes: up.nn.Recurrent(nn.GRUCell, *sizes)])
def test_torch_compile_stays_out_of_a_layer(make):
    layer, graphs = make(4, 5), []

    def model(x):
        return layer(x * 2, lengths=[3, 1])[0] + 1

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    assert_close(torch.compile(model, backend=backend)(X), model(X))
    assert len(graphs) <= 2  # one on each side, and none from within


class WithLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = up.nn.LSTM(4, 5, bidirectional=True)

    def forward(self, x, lengths):
        output, (h, _) = self.layer(x, lengths=lengths)
        return output, h


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda model, _: torch.fx.symbolic_trace(model)]
)
def test_a_trace_takes_other_lengths(trace):
    model, x = WithLengths(), torch.randn(4, 3, 4)
    traced, lengths = trace(model, (x, torch.tensor([4, 1, 2]))), torch.tensor([1, 3, 2])
    assert_close(traced(x, lengths), model(x, lengths))
