"""Writes what users store, with the release that is installed: `python write.py FOLDER`.

`format_1/` was written by the first release. Never write it again: it stands for the files that
users hold. A new format gets a new folder.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import unpadded as up
import unpadded.fluid as fluid

LAYERS = {
    "RNN": lambda: up.nn.RNN(2, 2, nonlinearity="relu"),
    "GRU": lambda: up.nn.GRU(2, 2, bidirectional=True),
    "LSTM": lambda: up.nn.LSTM(2, 3, proj_size=2),
    "converted": lambda: up.nn.convert(nn.LSTM(2, 2)),
    "GRUCell": lambda: up.nn.Recurrent(nn.GRUCell, 2, 2, recurrent_dropout=0.5, zoneout=0.25),
    "IndRNNCell": lambda: up.nn.Recurrent(up.nn.IndRNNCell, 2, 2),
    "LayerNormGRUCell": lambda: up.nn.Recurrent(up.nn.LayerNormGRUCell, 2, 2),
    "LayerNormLSTMCell": lambda: up.nn.Recurrent(up.nn.LayerNormLSTMCell, 2, 2),
    "SLSTMCell": lambda: up.nn.Recurrent(up.nn.SLSTMCell, 2, 2),
    "SRUCell": lambda: up.nn.Recurrent(up.nn.SRUCell, 2, 2),
}


def new_sampler():
    return up.data.TokenBatchSampler([3, 1, 4, 1, 5, 2, 6, 5, 3], 8, seed=7)


def new_program():
    """A recurrence, with the executor that has initialised it."""
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        x, rnn = fluid.data("x", [None, 2], "float32", 1), fluid.layers.DynamicRNN()
        with rnn.block():
            token, state = rnn.step_input(x), rnn.memory(shape=[2])
            fresh = fluid.layers.fc([token, state], 2, act="tanh")
            rnn.update_memory(state, fresh)
            rnn.output(fresh)
        output = rnn()
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(startup)
    return main, output, executor


def write(folder):
    torch.manual_seed(0)
    xs = up.Ragged.from_lengths(torch.randn(5, 2), [3, 0, 2])
    layers = {name: make().eval() for name, make in LAYERS.items()}
    outputs = {name: layer(xs)[0].detach() for name, layer in layers.items()}

    sampler = new_sampler()
    sampler.set_epoch(1)
    batches = iter(sampler)
    next(batches)
    state, pickled = sampler.state_dict(), pickle.dumps(sampler)
    rest = list(batches)
    sampler.set_epoch(2)

    main, output, _ = new_program()
    fluid.save(main, str(folder / "model"))
    outputs["fluid"] = fluid.to_module(main, "x", output)(xs).detach()

    state_dicts = {name: layer.state_dict() for name, layer in layers.items()}
    data = {"xs": xs, "outputs": outputs, "state_dicts": state_dicts}
    data |= {"sampler": state, "rest of epoch 1": rest, "epoch 2": list(sampler)}
    torch.save(data, folder / "data.pt")
    torch.save(layers, folder / "layers.pt")
    (folder / "sampler.pickle").write_bytes(pickled)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
