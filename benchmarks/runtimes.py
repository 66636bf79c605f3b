"""Against JAX and ONNX Runtime, which must first be seen to compute the same LSTM."""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.cells import LSTM
from benchmarks.passes import MODES, race_passes, scanned
from benchmarks.peers.problem import Batch, Problem, Weights
from benchmarks.peers.worker import solve_all
from benchmarks.report.table import NOT_MEASURED, Row, Table, duration, speed_up_row
from benchmarks.timing import Effort, in_fresh_process
from benchmarks.workloads import BATCHED, Workload


class Peer(NamedTuple):
    module: str
    packages: tuple[str, ...]
    modes: tuple[str, ...]


PEERS = {
    "JAX": Peer("jax_lstm", ("jax",), ("training", "inference")),
    "ONNX Runtime": Peer("onnx_lstm", ("onnx", "onnxruntime"), ("inference",)),
}


class _Case:
    def __init__(self, workload: Workload, effort: Effort) -> None:
        self.cell = LSTM(workload.width, workload.width)
        self.batches = [
            (torch.randn(sum(lengths), workload.width), lengths)
            for lengths in map(workload.draw, effort.seeds)
        ]
        passes = [{"ours": scanned(self.cell, *batch)} for batch in self.batches]
        self.seconds = {
            mode: race_passes(passes, is_training, effort)["ours"]
            for mode, is_training in MODES.items()
        }

    def problem(self) -> Problem:
        cell, bias = self.cell, self.cell.ih.bias.detach().clone()
        bias.chunk(4)[1].add_(1)  # the cell adds this to its forget gate
        weights = Weights(*(t.detach().numpy() for t in (cell.ih.weight, cell.hh.weight, bias)))
        return Problem(weights, [Batch(_padded(xs, n), np.array(n)) for xs, n in self.batches])

    def check(self, peer: str, mode: str, result: np.ndarray) -> None:
        xs, lengths = self.batches[0]
        ys = scanned(self.cell, xs, lengths)()
        if mode == "training":
            ours = torch.autograd.grad(ys.sum(), self.cell.hh.weight)[0].numpy()
        else:
            ours = _padded(ys, lengths)
        message = f"{peer} computes another LSTM in {mode}"
        np.testing.assert_allclose(result, ours, atol=1e-4 * np.abs(ours).max(), err_msg=message)


def measure(effort: Effort) -> Table:
    cases = {name: _Case(workload, effort) for name, workload in BATCHED.items()}
    rows = []
    for peer, (module, packages, modes) in PEERS.items():
        tasks = {(name, mode): cases[name].problem() for name in cases for mode in modes}
        answers = {}
        if all(map(find_spec, packages)):
            arguments = (module, tasks, effort, torch.get_num_threads())
            answers = in_fresh_process(solve_all, *arguments, has_torch=False)
        for name, mode in tasks:
            label, ours = f"{peer}, {name}, {mode}", cases[name].seconds[mode]
            if answer := answers.get((name, mode)):
                cases[name].check(peer, mode, answer.result)
                rows.append(speed_up_row(label, [ours, answer.seconds], answer.seconds / ours, 1))
            else:
                rows.append(Row(label, [duration(ours), NOT_MEASURED, ""], "≥ 1x"))
    return Table(["Case", "unpadded", "Peer", "Speed-up"], rows)


def _padded(tokens: Tensor, lengths: list[int]) -> np.ndarray:
    return pad_sequence(tokens.detach().split(lengths)).numpy()
