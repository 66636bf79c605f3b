"""A stack as one step, against the stack on whole sequences."""

import pytest
import torch
from torch import nn

import unpadded as up
from reference import map_leaves

LAYERS = {
    "RNN": lambda: up.nn.RNN(5, 8, 2, nonlinearity="relu", bias=False),
    "GRU": lambda: up.nn.GRU(5, 8, 3, dropout=0.5),
    "LSTM": lambda: up.nn.LSTM(5, 8, 2, proj_size=4),
    "converted": lambda: up.nn.convert(nn.LSTM(5, 8)),
    "Recurrent": lambda: up.nn.Recurrent(nn.LSTMCell, 5, 8, 2, zoneout=0.25, recurrent_dropout=0.5),
}


@pytest.mark.parametrize("name", LAYERS)
def test_frames_equal_the_whole_sequence(name):
    layer, frames, ys = LAYERS[name]().eval(), torch.randn(6, 3, 5), []
    state = (step := layer.as_step()).init_state(3)
    frozen = up.compile(step, frames[0], state).freeze()
    for x in frames:
        y, state = frozen(x, state)
        ys.append(y)
    layers_first = map_leaves(lambda leaf: leaf.transpose(0, 1), state)
    torch.testing.assert_close((torch.stack(ys), layers_first), layer(frames))


def test_the_step_trains_the_layers_own_parameters():
    layer, xs = up.nn.GRU(5, 8, 2, batch_first=True), torch.randn(3, 6, 5)
    step = layer.as_step()
    outputs = up.scan(step, xs, step.init_state(3))[0], layer(xs)[0]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.parameters()) for y in outputs))


def test_what_cannot_stream_says_why():
    with pytest.raises(ValueError, match="bidirectional GRU"):
        up.nn.GRU(5, 8, bidirectional=True).as_step()
    with pytest.raises(ValueError, match=r"\[batch, 2, ...\], with the layers second"):
        up.nn.GRU(5, 8, 2).as_step()(torch.ones(3, 5), torch.ones(2, 3, 8))
    step = LAYERS["Recurrent"]().as_step()
    with pytest.raises(ValueError, match=r"recurrent_dropout.*eval"):
        step(torch.ones(3, 5), step.init_state(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchs_quantizer_is_pointed_to_freeze():
    model = up.nn.convert(nn.Sequential(nn.LSTM(4, 4)))
    with pytest.warns(UserWarning, match=r"leaves unpadded's LSTM as it is.*freeze"):
        torch.ao.quantization.quantize_dynamic(model)
