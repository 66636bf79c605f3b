"""Training on a GPU: the Triton backend beside cuDNN's LSTM, the Python loop and the torch backend.

Run it with `make bench-gpu`. It needs a CUDA device, and prints its tables.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks.cells import CELLS
from benchmarks.passes import (
    Forward,
    packed_layer,
    padded_layer,
    python_loop,
    run,
    trainable,
)
from benchmarks.report.table import Row, Table, duration, speed_up_row, times
from benchmarks.timing import Effort, race
from benchmarks.workloads import BATCHED, Workload

MOST_OF_CUDNN, LEAST_OVER_LOOP = 1.5, 10
CUSTOM_CELLS = ("gru", "layernorm_lstm", "mogrifier", "slstm")
WORKLOADS = {
    f"{name}, hidden {width}": BATCHED[name]._replace(width=width)
    for name in ("words", "chars")
    for width in (128, 256, 512)
}
# The ways to run `backend="triton"`. The targets are for the first, which is the default.
FORMS = {
    "Triton": {"UNPADDED_TRITON_FORM": "auto", "UNPADDED_CUDA_GRAPHS": "0"},
    "Stepwise": {"UNPADDED_TRITON_FORM": "stepwise", "UNPADDED_CUDA_GRAPHS": "0"},
    "Stepwise, as a graph": {"UNPADDED_TRITON_FORM": "stepwise", "UNPADDED_CUDA_GRAPHS": "1"},
}
NO_GPU = "This benchmark needs a CUDA device, and torch finds none. Nothing was measured."


class Placed(nn.Module):
    """A cell of the zoo whose first state is made on its own device."""

    def __init__(self, name: str, width: int, device: torch.device) -> None:
        super().__init__()
        self.cell, self.device = CELLS[name](width, width).to(device), device

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.cell.forward(x, state)

    def init_state(self, batch: int, dtype: torch.dtype) -> Any:
        with self.device:
            return self.cell.init_state(batch, dtype)


def against_cudnn(workloads: Mapping[str, Workload], device: torch.device, effort: Effort) -> Table:
    rows = []
    for name, workload in workloads.items():
        xs, lengths = _batch(workload, device, effort)
        layer = nn.LSTM(workload.width, workload.width, device=device)
        forwards = _on_cell(Placed("lstm", workload.width, device), xs, lengths)
        forwards["packed"] = packed_layer(layer, xs, lengths)
        forwards["padded"] = padded_layer(layer, xs, lengths)
        took = _race(forwards, device, effort)
        ratio = took["Triton"] / min(took["packed"], took["padded"])
        figures = [*map(duration, took.values()), times(ratio)]
        rows.append(Row(name, figures, f"≤ {MOST_OF_CUDNN}x", ratio <= MOST_OF_CUDNN, ratio > 1))
    peers = ("cuDNN, packed", "cuDNN, padded", "Triton over the faster cuDNN")
    return Table(("LSTM", *FORMS, "torch backend", "Loop", *peers), rows)


def against_loop(workloads: Mapping[str, Workload], device: torch.device, effort: Effort) -> Table:
    rows = []
    for cell in CUSTOM_CELLS:
        for name, workload in workloads.items():
            xs, lengths = _batch(workload, device, effort)
            forwards = _on_cell(Placed(cell, workload.width, device), xs, lengths)
            took = _race(forwards, device, effort)
            seconds, speed_up = list(took.values()), took["loop"] / took["Triton"]
            rows.append(speed_up_row(f"{cell}, {name}", seconds, speed_up, LEAST_OVER_LOOP))
    return Table(("Cell", *FORMS, "torch backend", "Loop", "Loop over Triton"), rows)


def main() -> int:
    if not torch.cuda.is_available():
        print(NO_GPU, file=sys.stderr)
        return 1
    device = torch.device("cuda")
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"Triton {metadata.version('triton')}, cuDNN {torch.backends.cudnn.version()}. "
        "Forward and backward, in float32. By torch's default, cuDNN alone may use TF32."
    )
    for measure in (against_cudnn, against_loop):
        print(f"\n{measure(WORKLOADS, device, Effort()).markdown()}", flush=True)
    return 0


def _batch(workload: Workload, device: torch.device, effort: Effort) -> tuple[Tensor, list[int]]:
    torch.manual_seed(effort.first_seed)
    lengths = workload.draw(effort.first_seed)
    return torch.randn(sum(lengths), workload.width, device=device), lengths


def _on_cell(cell: Placed, xs: Tensor, lengths: list[int]) -> dict[str, Forward]:
    """A time counts only if the answer is right, so each form is compared with torch ops first."""
    tokens = trainable(xs)

    def scanned(backend: str) -> Tensor:
        init = cell.init_state(len(lengths), torch.float32)
        ragged = up.Ragged.from_lengths(tokens, lengths)
        return up.scan(cell, ragged, init, backend=backend)[0].values

    def outcome(backend: str) -> list[Tensor]:
        ys = scanned(backend)
        return [ys.detach(), *torch.autograd.grad(ys.sum(), [tokens, *cell.parameters()])]

    expected = outcome("torch")
    for name in [*FORMS] * 2:  # a graph is captured at the second call
        with _in_form(name):
            for found, wanted in zip(outcome("triton"), expected, strict=True):
                most = 1e-2 * float(wanted.abs().max())
                torch.testing.assert_close(found, wanted, rtol=0, atol=most)
    forwards: dict[str, Forward] = {name: partial(scanned, "triton") for name in FORMS}
    forwards["torch"] = partial(scanned, "torch")
    return forwards | {"loop": python_loop(cell, xs, lengths)}


@contextmanager
def _in_form(name: str) -> Iterator[None]:
    settings = FORMS.get(name, {})
    before = {key: os.environ[key] for key in settings if key in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for key in settings:
            del os.environ[key]
        os.environ.update(before)


def _race(
    forwards: Mapping[str, Forward], device: torch.device, effort: Effort
) -> dict[str, float]:
    def train(name: str) -> None:
        with _in_form(name):
            run([forwards[name]], is_training=True)
        torch.get_device_module(device).synchronize()

    return race({name: partial(train, name) for name in forwards}, effort)


if __name__ == "__main__":
    sys.exit(main())
