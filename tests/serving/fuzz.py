"""Edits step files at random, signs them again, and runs what loads: `fuzz.py SEED COUNT`.

It is a process of its own, since a crash is what it looks for.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import unpadded as up
from unpadded.export import step_file

ODD_VALUES = [-1, 0, 1, 2, 2**31, 2**63, -(2**63), 1.5, float("nan"), True, None, "", [], {}]
ODD_VALUES += [
    "int8",
    "int64",
    "bool",
    "float64",
    "float16",
    "bfloat16",
    "sum",
    "view",
    "exp",
    "lengths",
]


def samples():
    embed, cell, key = nn.Embedding(5, 4), nn.GRUCell(4, 4), nn.Linear(4, 4)

    def step(token, state, memory):
        weights = (key(memory) * state["h"].unsqueeze(1)).sum(2, keepdim=True).softmax(1)
        h = cell(embed(token) + (weights * memory).mean(1), state["h"])
        seen = state["seen"].scatter_add(1, h.argmax(1, keepdim=True), h[:, :1])
        return torch.cat([h, torch.rand_like(h)], 1), {"h": h, "seen": seen}

    state = {"h": torch.ones(1, 4), "seen": torch.ones(1, 4)}
    compiled = up.compile(step, torch.tensor([0]), state, up.Ragged.from_list([torch.ones(2, 4)]))
    return [compiled.freeze(precision) for precision in ("float32", "bfloat16", "int8")]


def taken_apart(content):
    size = step_file.HEADER.unpack_from(content)[2]
    body = content[step_file.HEADER.size :]
    return json.loads(body[:size]), body[size:]


def places(value):
    if isinstance(value, (list, dict)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def edit(document, rng):
    everywhere = [*places(document)]
    holder, key = rng.choice(everywhere)
    if (chance := rng.random()) < 0.45 and type(holder[key]) is int:
        holder[key] = rng.choice([holder[key] - 1, holder[key] + 1, 2 * holder[key], -holder[key]])
    elif chance < 0.7:
        alike = [other[at] for other, at in everywhere if type(other[at]) is type(holder[key])]
        holder[key] = json.loads(json.dumps(rng.choice(alike)))
    elif chance < 0.9:
        holder[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
    else:
        del holder[key]


def example(leaf):
    if None in leaf.features:
        tokens = torch.ones(5, *leaf.features[1:], dtype=leaf.dtype)
        return up.Ragged.from_lengths(tokens, [2, 3])
    return torch.ones(2, *leaf.features, dtype=leaf.dtype)


def outcome(path):
    try:
        step = up.load(path)
    except ValueError as error:
        assert str(path) in str(error)
        return "refused"
    interface = step.runner.interface
    parts = zip(interface.trees, interface.arguments, strict=True)
    try:
        step(*(tree.build([*map(example, leaves)]) for tree, leaves in parts))
    except (IndexError, ZeroDivisionError, ValueError):
        return "raised"
    return "ran"


def main(seed, count):
    import resource  # which Windows lacks, where the tests still import this file

    torch.manual_seed(seed)
    rng, outcomes = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        path, contents = Path(folder) / "step", []
        for step in samples():
            step.save(path)
            contents.append(path.read_bytes())
        resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
        for _ in range(count):
            document, weights = taken_apart(rng.choice(contents))
            for _ in range(rng.randint(1, 2)):
                edit(document, rng)
            path.write_bytes(step_file.assemble(json.dumps(document).encode(), weights))
            outcomes[outcome(path)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
