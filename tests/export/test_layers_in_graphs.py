"""The layers under `torch.compile`, `torch.export` and ONNX."""

import pytest
import torch
from torch import nn

import unpadded as up
from export.roads import (
    EXAMPLE,
    Model,
    as_onnx,
    assert_holds_for_other_lengths,
    each_road,
    one_road_each,
    padded,
)
from unpadded import Ragged

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
# With the operator that each is in ONNX.
LAYERS = {
    "RNN": (lambda: up.nn.RNN(4, 8, nonlinearity="relu", bias=False, bidirectional=True), "RNN"),
    "GRU": (lambda: up.nn.GRU(4, 8, 2, batch_first=True), "GRU"),
    "LSTM": (lambda: up.nn.LSTM(4, 8, bidirectional=True), "LSTM"),
    "projected": (lambda: up.nn.LSTM(4, 8, proj_size=3), "Scan"),
    "Recurrent": (lambda: up.nn.Recurrent(nn.LSTMCell, 4, 8, 2, zoneout=0.25).eval(), "Scan"),
}


def with_lengths(self, x, lengths):
    x = x if self.layer.batch_first else x.transpose(0, 1)
    _, state = self.layer(Ragged.from_padded(x, lengths, batch_first=self.layer.batch_first))
    return self.layer(x, state, lengths=lengths.flip(0))


@one_road_each("projected", "LSTM", "Recurrent", "RNN", "GRU")
def test_ragged_and_padded_input_with_a_state(case, road):
    make, operator = LAYERS[case]
    graph = assert_holds_for_other_lengths(road, Model(with_lengths, layer=make()))
    if road == "onnx":
        assert {"RNN", "GRU", "LSTM", "Scan"} & {*graph.operators} == {operator}


@each_road
def test_ragged_output(road):
    def run(self, x, lengths):
        return self.layer(Ragged.from_padded(x, lengths))[0]

    assert_holds_for_other_lengths(road, Model(run, layer=up.nn.GRU(4, 8)))


@pytest.mark.parametrize("road", ["compile", "onnx"])
@pytest.mark.parametrize("name", ["LSTM", pytest.param("Recurrent", marks=pytest.mark.slow)])
def test_dense_input(name, road):
    model = Model(lambda self, x, _: self.layer(x), layer=LAYERS[name][0]())
    assert_holds_for_other_lengths(road, model)


def test_a_dense_export_of_a_plain_layer_needs_only_torch():
    model = Model(lambda self, x: self.layer(x), layer=up.nn.LSTM(4, 8))
    code = torch.export.export(model, padded(EXAMPLE)[:1]).graph_module.code
    assert "aten.lstm" in code and "unpadded" not in code


def test_one_sequence_in_onnx():
    model, x = Model(lambda self, x: self.layer(x), layer=up.nn.GRU(4, 8)), torch.randn(9, 4)
    torch.testing.assert_close(as_onnx(model, (x[:5],))(x), model(x))


@pytest.mark.parametrize("cell", [nn.GRUCell, up.nn.LayerNormLSTMCell])
def test_regularised_training_is_one_graph(cell):
    torch.compiler.reset()
    layer = up.nn.Recurrent(cell, 4, 8, 2, dropout=0.5, recurrent_dropout=0.5, zoneout=0.25)
    x, results = torch.randn(6, 3, 4), []
    for run in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        torch.manual_seed(0)
        output = run(x, lengths=torch.tensor([6, 0, 2]))[0]
        results.append([output, *torch.autograd.grad(output.sum(), layer.parameters())])
    torch.testing.assert_close(*results)


def test_packed_input_breaks_the_graph_and_still_works():
    torch.compiler.reset()
    layer, packed = up.nn.Recurrent(nn.GRUCell, 4, 8), up.pack_sequence([*torch.randn(2, 3, 4)])
    graph = torch.compile(layer, backend="aot_eager")
    torch.testing.assert_close(graph(packed)[0].data, layer(packed)[0].data)
