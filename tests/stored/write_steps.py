"""Writes frozen and exported steps, with the installed release: `python write_steps.py FOLDER`.

Never write `step_format_1/` again: it stands for the files that users hold.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import unpadded as up

PRECISIONS = ("float32", "bfloat16", "int8")


def write(folder):
    torch.manual_seed(0)
    embed, cell, key = nn.Embedding(5, 4), nn.GRUCell(8, 4), nn.Linear(4, 4)

    def step(token, state, memory):
        weights = (key(memory) * state["h"].unsqueeze(1)).sum(2, keepdim=True).softmax(1)
        h = cell(torch.cat([embed(token), (weights * memory).mean(1)], 1), state["h"])
        return h.flip(1), {"h": h, "seen": state["seen"].scatter_add(1, token[:, None], h[:, :1])}

    xs = up.Ragged.from_list([[1, 4, 0], [], [2, 2]])
    init = {"h": torch.randn(3, 4), "seen": torch.zeros(3, 5)}
    memory = up.Ragged.from_lengths(torch.randn(6, 4), [2, 1, 3])
    compiled, data = up.compile(step, xs[0], init, memory), {"arguments": (xs, init, memory)}
    for precision in PRECISIONS:
        (frozen := compiled.freeze(precision)).save(folder / f"{precision}.step")
        data[precision] = up.scan(frozen, xs, init, static=memory)
    (folder / "int8.pickle").write_bytes(pickle.dumps(frozen))
    torch.save(data, folder / "data.pt")


def write_operator_call(folder):
    """As an exported graph holds it, but apart from torch's own file format."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = up.nn.LayerNormGRUCell(2, 3)

        def forward(self, xs, init):
            return up.scan(self.cell, xs, init, reverse=True)

    class Watcher(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is torch.ops.unpadded.scan.default:
                self.call = [args[0], [*args[1]], [t.detach() for t in args[2]], *args[3:]]
            return super().call_function(target, args, kwargs)

    torch.manual_seed(0)
    model, tokens, init = Model(), torch.randn(5, 2, requires_grad=True), torch.randn(3, 3)
    xs = up.Ragged.from_lengths(tokens, [3, 0, 2])
    watcher = Watcher(torch.export.export(model, (xs, init)).graph_module)
    watcher.run(*model.parameters(), xs.values, xs.offsets, init)
    ys, final = model(xs, init)
    results = [t.detach() for t in (final, ys.values, *torch.autograd.grad(final.sum(), tokens))]
    torch.save((watcher.call, results), folder / "operator.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    write_operator_call(Path(sys.argv[1]))
