"""Writes frozen steps, with the release that is installed: `python write_steps.py FOLDER`.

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


if __name__ == "__main__":
    write(Path(sys.argv[1]))
