"""What a call pays for finding its program, by what the step reads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import unpadded as up
from benchmarks.cells import LSTM, Pair
from benchmarks.passes import MODES, race_passes
from benchmarks.report.table import Row, Table, duration
from benchmarks.timing import Effort

_WIDTH, _STEPS, _WORDS = 32, 5, 500_000


class _Scaled(LSTM):
    def __init__(self) -> None:
        super().__init__(_WIDTH, _WIDTH)
        self.gain = 0.5

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        return super().forward(self.gain * x, state)


class _LookingUp(_Scaled):
    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        return super().forward(self.vocabulary["7"] * x, state)


def measure(effort: Effort) -> Table:
    xs = up.Ragged.from_lengths(torch.randn(_STEPS, _WIDTH), [_STEPS])
    plain, near, changing, looking_up = _Scaled(), _Scaled(), _Scaled(), _LookingUp()
    near.vocabulary = looking_up.vocabulary = {str(word): word for word in range(_WORDS)}
    init = plain.init_state(1, torch.float32)

    def scan(step: Callable[..., object], backend: str = "native") -> Tensor:
        return up.scan(step, xs, init, backend=backend)[0].values

    def decay() -> Tensor:
        changing.gain *= 0.999
        return scan(changing)

    decay()  # the race's first run then compiles for a gain that changes
    cases = {
        "A module": partial(scan, plain),
        "The module, from `up.compile`": partial(scan, up.compile(plain, xs[0], init)),
        f"With an unused dict of {_WORDS:,} words": partial(scan, near),
        "Reading that dict": partial(scan, looking_up),
        "With a float that changes at every call": decay,
        'The module, on `backend="eager"`': partial(scan, plain, "eager"),
    }
    rows = []
    for case, forward in cases.items():  # apart, since the slow ones would empty the others' caches
        took = (race_passes([{case: forward}], mode, effort)[case] for mode in MODES.values())
        rows.append(Row(case, [*map(duration, took)]))
    return Table(["Step", "Training", "Inference"], rows)
