"""States that are not wide vectors, each against a yardstick that needs no other package."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks import narrow, passes
from benchmarks.passes import MODES, Forward, race_passes, trainable
from benchmarks.report.table import Table, duration, ratio_row
from benchmarks.timing import Effort

Race = dict[str, Forward]
_CHUNK = 64


def _ys(step: Callable[..., Any], xs: Any, init: Any) -> Tensor:
    return up.scan(step, xs, init, backend="native")[0]


def scalars(name: str) -> Race:
    """Against the same numbers as one wide row."""
    step, xs, init = narrow.problem(name)
    wide = tuple(trainable(x.T.contiguous()[None]) for x in xs), tuple(s[None] for s in init)
    return {"ours": partial(_ys, step, xs, init), "yardstick": partial(_ys, step, *wide)}


def remember(x: tuple[Tensor, ...], memory: Tensor) -> tuple[Tensor, Tensor]:
    """Linear attention, with a gate for each head."""
    query, key, value, gate = x
    memory = gate.exp()[..., None, None] * memory + key.unsqueeze(-1) * value.unsqueeze(-2)
    return (query.unsqueeze(-2) @ memory).squeeze(-2), memory


def correct(x: tuple[Tensor, ...], memory: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule: it writes only what the memory does not hold already."""
    query, key, value, gate = x
    held = (key.unsqueeze(-2) @ memory).squeeze(-2)
    return remember((query, key, value - held, gate), memory)


def remember_in_chunks(xs: tuple[Tensor, ...], memory: Tensor) -> Tensor:
    ys, is_future = [], torch.ones(_CHUNK, _CHUNK, dtype=torch.bool).triu(1)
    for query, key, value, gate in zip(
        *(x.transpose(1, 2).split(_CHUNK, 2) for x in xs), strict=True
    ):
        decay = gate.cumsum(-1).unsqueeze(-1)
        within = (decay - decay.mT).masked_fill(is_future, -torch.inf).exp()
        ys.append((query * decay.exp()) @ memory + (query @ key.mT * within) @ value)
        last = decay[..., -1:, :]
        memory = last.exp() * memory + (key * (last - decay).exp()).mT @ value
    return torch.cat(ys, 2).transpose(1, 2)


def matrix(
    step: Callable[..., Any], batch: int, steps: int, heads: int, keys: int, values: int
) -> Race:
    parts = [0.1 * torch.randn(batch, steps, heads, width) for width in (keys, keys, values)]
    xs = tuple(map(trainable, (*parts, -0.1 * torch.rand(batch, steps, heads))))
    init = torch.zeros(batch, heads, keys, values)
    return {
        "ours": partial(_ys, step, xs, init),
        "yardstick": partial(remember_in_chunks, xs, init),
    }


def echo(sample: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    line, at = state
    y = sample + 0.7 * line.gather(1, at)
    return y, (line.scatter(1, at, y), (at + 1) % line.shape[1])


def delay_line(slots: int, few: int) -> Race:
    samples, start = trainable(torch.randn(1, 20_000, 1)), torch.zeros(1, 1, dtype=torch.long)
    ours, yardstick = (
        partial(_ys, echo, samples, (torch.zeros(1, n), start)) for n in (slots, few)
    )
    return {"ours": ours, "yardstick": yardstick}


def comb(frame: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    y = frame + 0.7 * window[:, 0]
    return y, torch.cat([window[:, 1:], y[:, None]], 1)


def shifted_window(slots: int, few: int) -> Race:
    frames = trainable(torch.randn(1, 20_000, 16))
    ours, yardstick = (partial(_ys, comb, frames, torch.zeros(1, n, 16)) for n in (slots, few))
    return {"ours": ours, "yardstick": yardstick}


class ConvolutionalLSTM(nn.Module):
    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.shape = channels, side, side
        self.gates = nn.Conv2d(2 * channels, 4 * channels, 3, padding=1)

    def init_state(self, batch: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        h = torch.zeros(batch, *self.shape, dtype=dtype)
        return h, h.clone()

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        i, f, g, o = self.gates(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


def convolutional(channels: int, side: int) -> Race:
    cell, lengths = ConvolutionalLSTM(channels, side), [20] * 8
    xs = torch.randn(sum(lengths), *cell.shape)
    return {
        "ours": passes.scanned(cell, xs, lengths),
        "yardstick": passes.python_loop(cell, xs, lengths),
    }


# What to race, and the most that ours may take.
CASES: dict[str, tuple[Callable[[], Race], float]] = {
    "Scalars: a catchment": (partial(scalars, "catchment"), 1.5),
    "Scalars: advantages": (partial(scalars, "advantage"), 1.5),
    "Linear attention, 2 x 256, 4 x 128 x 256": (partial(matrix, remember, 2, 256, 4, 128, 256), 1),
    "Linear attention, 1 x 1024, 24 x 64 x 64": (partial(matrix, remember, 1, 1024, 24, 64, 64), 1),
    "Delta rule, 2 x 256, 4 x 128 x 256": (partial(matrix, correct, 2, 256, 4, 128, 256), 2),
    "Delta rule, 1 x 1024, 24 x 64 x 64": (partial(matrix, correct, 1, 1024, 24, 64, 64), 2),
    "A delay line of 4,096": (partial(delay_line, 4096, 16), 2),
    "A shifted window of 4,096 x 16": (partial(shifted_window, 4096, 16), 2),
    "Convolutional LSTM, 16 x 16 x 16": (partial(convolutional, 16, 16), 1 / 1.5),
    "Convolutional LSTM, 32 x 32 x 32": (partial(convolutional, 32, 32), 1 / 1.5),
}


def measure(effort: Effort) -> Table:
    rows = []
    for name, (prepare, limit) in CASES.items():
        batch = prepare()
        for mode, is_training in MODES.items():
            ours, other = race_passes([batch], is_training, effort).values()
            row = ratio_row(f"{name}, {mode}", ours, other, limit, duration)
            rows.append(row._replace(is_behind=limit <= 1 and ours > other))
    return Table(["Case", "unpadded", "Yardstick", "Ratio"], rows)
