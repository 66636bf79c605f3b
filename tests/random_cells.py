"""Composes random cells, and compares the compiled backends with `eager` on them.

    python tests/random_cells.py --minutes 20 --seed 1000

Each failure prints its cell as source. `--seed` with that cell's seed and `--minutes 0` repeats it.
"""

import argparse
import itertools
import linecache
import os
import random
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.nn.functional as F

import unpadded as up
from compiler.composer import WIDTHS, Composer
from compiler.shapes import buffer_step, matrix_step
from reference import COMPILED, assert_close, named_tensors
from unpadded.backends.cpu import kernel, lanes, native, plan
from unpadded.backends.cpu.plan import slices
from unpadded.backends.cpu.threads import Split, Splitter
from unpadded.compiler.stage import loop


@dataclass
class Case:
    """A cell as source, the shapes of all that it is given, and how it is called."""

    seed: int
    source: str
    dtype: torch.dtype
    lengths: list
    inputs: list
    states: list
    static: tuple | None
    memory: int | None  # its width
    weights: list
    options: dict
    frozen: float  # the share of inputs that want no gradient
    unused: float  # the share of outputs that the loss leaves out
    split: Split | None  # forced, since small cells would never be shared among threads
    pauses: bool
    packs: bool  # its weights, even for a few tokens
    in_lanes: bool  # however wide it is, and however few its sequences are
    slice_bytes: int | None  # to aim at, since small states would never count as large

    def __str__(self):
        facts = (f"# {name}: {value}" for name, value in vars(self).items() if name != "source")
        return "\n".join([*facts, self.source])

    def build(self, dtype):
        """The arguments of `scan`, and the weights. Each dtype gets the same numbers."""
        generator, rng = torch.Generator().manual_seed(self.seed), random.Random(self.seed)

        def draw(*shape, scale=1):
            values = (scale * torch.randn(shape, generator=generator)).to(dtype)
            return values.requires_grad_(rng.random() >= self.frozen)

        tokens, batch = sum(self.lengths), len(self.lengths)
        xs = [draw(tokens, *shape) for shape in self.inputs]
        xs.append(torch.randint(5, (tokens,), generator=generator))
        init = [draw(batch, *shape) for shape in self.states]
        init += [] if self.slice_bytes else [torch.arange(batch), torch.arange(batch) % 2 == 0]
        static = {"static": draw(batch, *self.static)} if self.static else {}
        if self.memory:
            sizes = [rng.choice((1, 1, 2, 3, 7, 13)) for _ in range(batch)]
            static["memory"] = up.Ragged.from_lengths(draw(sum(sizes), self.memory), sizes)
        weights = [draw(*shape, scale=max(shape, default=1) ** -0.5) for shape in self.weights]
        scope = {"torch": torch, "F": F, "w": weights, "derived": [w.tanh() for w in weights]}
        file = f"<random cell {self.seed}>"
        # Lets tracebacks and the compiler's messages quote the cell's lines.
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
        exec(compile(self.source, file, "exec"), scope)
        xs = [up.Ragged.from_lengths(x, self.lengths) for x in xs]
        return {"step": scope["step"], "xs": xs, "init": init, "static": static or None}, weights

    def outcome(self, backend, dtype):
        """Every value and every gradient, by name."""
        arguments, weights = self.build(dtype)
        options = self.options | ({"checkpoint": None} if backend == "eager" else {})
        outputs = named_tensors(up.scan(**arguments, **options, backend=backend), "result")
        sources = named_tensors(arguments | {"step": weights}, "the gradient of input")
        sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
        generator, rng = torch.Generator().manual_seed(1), random.Random(self.seed)
        terms = [
            (t * torch.randn(t.shape, generator=generator)).sum()
            for t in outputs.values()
            if t.is_floating_point() and rng.random() >= self.unused
        ]
        loss = sum(terms, torch.zeros((), requires_grad=True))
        loss.backward()
        addresses = [t.grad.data_ptr() for t in sources.values() if t.grad is not None]
        assert len(set(addresses)) == len(addresses), "Two gradients share their memory."
        return outputs | {
            name: torch.zeros_like(t) if t.grad is None else t.grad for name, t in sources.items()
        }

    def check(self, backend):
        with ExitStack() as patches:
            if self.split:
                patches.enter_context(patch.object(Splitter, "__call__", self._split))
            if self.pauses:
                patches.enter_context(patch.object(native, "_WORK_BETWEEN_PAUSES", 0))
            if self.packs:
                patches.enter_context(patch.object(kernel.weights, "FEW_ROWS", 0))
            if self.in_lanes:
                patches.enter_context(patch.multiple(lanes, LEAST_TOKENS=0, LEAST_BUSY_LANES=1))
                patches.enter_context(patch.multiple(lanes.widen, _WIDEST_ROW=99, _MOST_WORK=10**5))
                patches.enter_context(patch.object(plan, "STRETCH_ROWS", 3 if self.pauses else 32))
            if self.slice_bytes:
                sizes = {"_BEST_BYTES": self.slice_bytes, "_LEAST_BYTES": 1, "_LEAST_TERMS": 2}
                sizes["_LEAST_BUNDLES"] = 2 + self.seed % 3
                patches.enter_context(patch.multiple(slices, **sizes))
                patches.enter_context(patch.object(loop, "_LARGE_BYTES", 0))
            assert_close(self.outcome(backend, self.dtype), self.outcome("eager", self.dtype))

    def _split(self, batch, parts):
        return parts or min(self.split[0], batch.sequences), self.split[1]


def random_case(seed):
    """The case of this seed. It is well conditioned, so a difference is a fault."""
    rng = random.Random(seed)
    return next(filter(_is_well_conditioned, (_compose(seed, rng) for _ in itertools.count())))


def _vector_step(rng):
    width = rng.choice(WIDTHS)

    def shape():
        return rng.choice([(width,), (width,), (rng.choice(WIDTHS),), (rng.randint(1, 4), width)])

    inputs = {f"x{at}": shape() for at in range(rng.randint(1, 2))}
    states = {f"h{at}": shape() for at in range(rng.randint(1, 3))}
    static = {"static": shape()} if rng.random() < 0.4 else {}
    memory = {"memory": shape()[-1]} if rng.random() < 0.35 else {}
    composer = Composer(rng, inputs | static | states, memory)
    for _ in range(rng.randint(3, 16)):
        composer.add_random_line()
    composer.pool_memories()
    # Most loose ends feed a state, or few lines would lie inside the loop.
    ys = [composer.recent() for _ in range(rng.randint(0, 2))]
    sources = {old: [] for old in states}
    for name in composer.unread():
        rng.choice([ys, [], *3 * list(sources.values())]).append(name)
    new_states = [composer.add_state(old, sources[old]) for old in states]
    ys += rng.sample([*new_states, "count", f"{composer.recent()} > 0.137"], rng.randint(0, 2))
    return composer, inputs, states, ys, new_states, static, memory


def _compose(seed, rng):
    kind = (_vector_step, _vector_step, matrix_step, _vector_step, buffer_step)[seed % 5]
    composer, inputs, states, ys, new_states, *rest = kind(rng)
    static, memory = rest or ({}, {})
    own = f"[{', '.join(states)}, count, flag] = state"
    if kind is matrix_step:  # whose slices would meet in a state that they all share
        own = f"[{', '.join(states)}], count, flag = state, token, token > 2"
    else:
        new_states.append(rng.choice(("count", "count + token")))
        new_states.append(rng.choice(("~flag", f"{composer.recent()}.flatten(1)[:, 0] > 0.137")))
    lines = [
        "def step(x, state, given=None):",
        f"[{', '.join(inputs)}, token] = x",
        own,
        *(f"{name} = given['{name}']" for name in static | memory),
        *composer.lines,
        f"return [{', '.join(ys)}] or None, [{', '.join(new_states)}]",
    ]
    return Case(
        seed=seed,
        source="\n    ".join(lines) + "\n",
        dtype=rng.choice((torch.float64, torch.float64, torch.float32)),
        lengths=_lengths(rng, scale=5 if kind is matrix_step else 1),
        inputs=list(inputs.values()),
        states=list(states.values()),
        static=static.get("static"),
        memory=memory.get("memory"),
        weights=composer.weights,
        options={"reverse": rng.random() < 0.3, "checkpoint": rng.choice((None,) * 8 + (2, 5))},
        frozen=rng.choice((0, 0, 0, 0.3, 0.7, 1)),
        unused=rng.choice((0, 0, 0.5)),
        split=rng.choice((None, None, (2, 1), (3, 1), (1, 2))),
        pauses=rng.random() < 0.3,
        packs=seed % 2 == 1,
        in_lanes=kind is not matrix_step and rng.random() < 0.4,
        slice_bytes=rng.choice((16, 64, 256)) if kind is matrix_step else None,
    )


def _lengths(rng, scale):
    """Some batches span several groups of rows, and some sequences several tiles."""
    batch = rng.choice((0, 1, 4, 5, 6, 12, 30, 48, 110))
    lengths = [rng.choice((0, 1, 1, 2, 3, 5, 9 * scale)) for _ in range(batch // scale)]
    lengths.insert(rng.randint(0, batch), 150 if rng.random() < 0.02 else rng.randint(2, 9))
    return lengths


def _is_well_conditioned(case):
    """Whether eager float32 stays well within its tolerance of eager float64."""
    try:
        outcomes = [case.outcome("eager", t).values() for t in (torch.float32, torch.float64)]
    except RuntimeError as error:
        if "memory descriptor" not in str(error):
            raise
        return False  # torch itself cannot run it: its gradient of `gelu` refuses some strides
    pairs = ((narrow.double(), wide.double()) for narrow, wide in zip(*outcomes, strict=True))
    return all((a - b).abs().max() <= 1e-5 * b.abs().max().clamp_min(1e-3) for a, b in pairs)


def fuzz(first_seed, minutes):
    """Checks one seed after another, and returns the number of failures."""
    deadline, failures = time.monotonic() + 60 * minutes, 0
    for seed in itertools.count(first_seed):
        # Shown first, since a fault in native code may end the process.
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        case = random_case(seed)
        for backend in COMPILED:
            try:
                case.check(backend)
            except Exception:
                failures += 1
                print(f"# backend: {backend}\n{case}\n{traceback.format_exc(-3)}", flush=True)
        if time.monotonic() >= deadline:
            break
    print(f"{failures} failures in seeds {first_seed} to {seed}")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=1, help="how long to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNPADDED_CACHE_DIR"] = folder
        return 1 if fuzz(arguments.seed, arguments.minutes) else 0


if __name__ == "__main__":
    sys.exit(main())
