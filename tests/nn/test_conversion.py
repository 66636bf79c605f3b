"""`convert` and `revert`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import unpadded as up

X = torch.linspace(-1, 1, 24).view(3, 2, 4)


def test_convert_keeps_objects_parameters_and_hooks():
    model = nn.ModuleDict({"a": nn.LSTM(4, 5), "b": nn.ModuleList([nn.GRU(4, 5), nn.RNN(4, 5)])})
    layers, weights, calls = [model.a, *model.b], list(model.parameters()), []
    expected = model.a(X)
    model.a.register_forward_hook(lambda *_: calls.append(1))
    assert up.nn.convert(up.nn.convert(model)) is model
    assert [type(layer) for layer in layers] == [up.nn.LSTM, up.nn.GRU, up.nn.RNN]
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert_close(model.a(X, lengths=[3, 3]), expected)
    assert calls == [1]


def test_convert_keeps_a_parametrization_and_spares_copies():
    layer = parametrizations.weight_norm(nn.LSTM(4, 5), "weight_hh_l0")
    twin = copy.deepcopy(layer)
    up.nn.convert(layer)
    assert isinstance(layer, up.nn.LSTM) and not isinstance(twin, up.nn.LSTM)
    assert_close(layer(X, lengths=[3, 3]), twin(X))
    assert type(parametrize.remove_parametrizations(layer, "weight_hh_l0")) is up.nn.LSTM


class Doubled(nn.LSTM):
    def forward(self, x):
        return 2 * super().forward(x)[0]


class Scaled(Doubled):
    def __init__(self, scale):
        super().__init__(4, 5)
        self.scale = scale

    def forward(self, x):
        return self.scale * super().forward(x)


@pytest.mark.parametrize("norm", [False, True])
def test_a_subclass_keeps_its_code_and_takes_a_ragged(norm):
    layer = Scaled(3)
    layer = parametrizations.weight_norm(layer, "weight_hh_l0") if norm else layer
    want, text, names = layer(X), repr(layer), set(vars(layer))
    up.nn.convert(layer)
    assert isinstance(layer, Scaled) and isinstance(layer, up.nn.LSTM) and repr(layer) == text
    assert_close(layer(up.Ragged.from_padded(X, batch_first=False))[1], want[:, 1])
    assert parametrize.type_before_parametrizations(up.nn.revert(layer)) is Scaled
    assert set(vars(layer)) == names
    assert_close(layer(X), want)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_converted_subclass_is_copied_and_pickled(duplicate):
    layer = up.nn.convert(Scaled(3))
    twin = duplicate(layer)
    assert type(twin) is type(layer)
    assert_close(twin(X), layer(X))
    assert type(up.nn.revert(twin)) is Scaled and isinstance(layer, up.nn.LSTM)


def test_revert_undoes_only_what_convert_did():
    model = nn.Sequential(nn.RNN(4, 5), up.nn.GRU(4, 5), nn.LSTM(4, 5), nn.Linear(4, 5))
    classes, lines = list(map(type, model)), []
    up.nn.convert(up.nn.convert(model, report=lines.append))
    assert lines == [
        "converted 0 (RNN)",
        "skipped 1 (GRU): it is unpadded's already",
        "converted 2 (LSTM)",
    ]
    assert up.nn.revert(up.nn.revert(model)) is model and list(map(type, model)) == classes


class DropsWeights(nn.GRU):
    def forward(self, x):
        self._flat_weights = [nn.functional.dropout(w) for w in self.parameters()]
        return super().forward(x)


class KeepsSorted(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return hx


def with_own_forward():
    layer = nn.GRU(4, 5)
    layer.forward = layer.forward
    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: DropsWeights(4, 5), "DropsWeights uses _flat_weights"),
        (lambda: KeepsSorted(4, 5), "KeepsSorted overrides permute_hidden"),
        (lambda: nn.RNNBase("GRU", 4, 5), "derives from none"),
        (lambda: torch.ao.nn.quantizable.LSTM(4, 5), "derives from none"),
        (with_own_forward, "forward has been replaced"),
    ],
)
def test_a_layer_that_might_change_its_results_is_left_and_named(build, reason):
    model, lines = nn.ModuleDict({"encoder": build()}), []
    before = type(model.encoder)
    with pytest.warns(UserWarning, match=f"left encoder as it is, because .*{reason}"):
        up.nn.convert(model, report=lines.append)
    assert type(model.encoder) is before
    assert lines[0].startswith("skipped encoder") and reason in lines[0]
