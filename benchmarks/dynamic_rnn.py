"""A `DynamicRNN` with `lstm_unit` against the same cell under `scan`: one step of SGD each."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks.cells import Pair, PairCell
from benchmarks.report.table import Row, Table, duration, times
from benchmarks.timing import Effort, race
from benchmarks.workloads import BATCHED, Workload
from unpadded import fluid

MOST_OVERHEAD, _LEARNING_RATE = 1.3, 0.01

Train = Callable[[Tensor, list[int]], float]


class LSTMUnit(PairCell):
    """Paddle's `lstm_unit`, with its layout of the weights."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        super().__init__(len(weight) // 2, len(weight) // 2)
        self.weight, self.bias = (
            nn.Parameter(torch.tensor(weight)),
            nn.Parameter(torch.tensor(bias)),
        )

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        h, c = state
        i, f, o, g = (torch.cat([x, h], dim=1) @ self.weight + self.bias).chunk(4, dim=1)
        c = torch.sigmoid(f + 1) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, (h, c)


def measure(effort: Effort) -> Table:
    rows = []
    for name, workload in BATCHED.items():
        with fluid.scope_guard(fluid.Scope()):
            legacy, direct = _race(workload, effort)
        figures = [duration(legacy), duration(direct), times(legacy / direct)]
        rows.append(Row(name, figures, f"≤ {MOST_OVERHEAD}x", legacy <= MOST_OVERHEAD * direct))
    return Table(["Workload", "`DynamicRNN`", "`scan`", "Ratio"], rows)


def _race(workload: Workload, effort: Effort) -> tuple[float, float]:
    legacy = _program(workload.width)
    weights = (np.array(fluid.global_scope().find_var(name).get_tensor()) for name in "wb")
    direct = partial(_train_cell, LSTMUnit(*weights))
    batches = [(torch.randn(sum(n), workload.width), n) for n in map(workload.draw, effort.seeds)]

    def losses(train: Train) -> list[float]:
        return [train(*batch) for batch in batches]

    for _ in range(2):  # the second losses also depend on the gradients
        np.testing.assert_allclose(losses(legacy), losses(direct), atol=1e-5)
    took = race({"legacy": partial(losses, legacy), "direct": partial(losses, direct)}, effort)
    return took["legacy"] / len(batches), took["direct"] / len(batches)


def _program(width: int) -> Train:
    main, startup, layers = fluid.Program(), fluid.Program(), fluid.layers
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        xs = fluid.data("xs", [None, width], "float32", lod_level=1)
        rnn = layers.DynamicRNN()
        with rnn.block():
            x, h, c = rnn.step_input(xs), rnn.memory(shape=[width]), rnn.memory(shape=[width])
            names = {"param_attr": fluid.ParamAttr("w"), "bias_attr": fluid.ParamAttr("b")}
            new_h, new_c = layers.lstm_unit(x, h, c, forget_bias=1.0, **names)
            rnn.update_memory(h, new_h)
            rnn.update_memory(c, new_c)
            rnn.output(new_h)
        loss = layers.mean(rnn())
        fluid.optimizer.SGD(_LEARNING_RATE).minimize(loss)
    place = fluid.CPUPlace()
    executor = fluid.Executor(place)
    executor.run(startup)

    def train(xs: Tensor, lengths: list[int]) -> float:
        feed = {"xs": fluid.create_lod_tensor(xs.numpy(), [lengths], place)}
        return executor.run(main, feed=feed, fetch_list=[loss])[0].item()

    return train


def _train_cell(cell: LSTMUnit, xs: Tensor, lengths: list[int]) -> float:
    init, weights = cell.init_state(len(lengths), xs.dtype), list(cell.parameters())
    ys, _ = up.scan(cell, up.Ragged.from_lengths(xs, lengths), init, backend="native")
    loss = ys.values.mean()
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.detach().sub_(gradient, alpha=_LEARNING_RATE)
    return loss.item()
