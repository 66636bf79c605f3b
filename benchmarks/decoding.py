"""`generate` and `beam_search`, against the greedy loop that a user would write."""

from functools import partial

import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks.machine import threads
from benchmarks.report.table import Table, speed_up_row
from benchmarks.timing import Effort, race

_VOCABULARY, _LENGTH = 100, 100
# For each width and batch: that of `generate`, and that of a beam of 4.
_TARGETS = {(64, 1): (10, 3), (256, 1): (2.5, 2), (256, 32): (2, 1.5)}


class _Speller(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(_VOCABULARY, width), nn.GRUCell(width, width)
        self.output = nn.Linear(width, _VOCABULARY)
        self.output.bias.data[0] = -30  # so that the end is looked for, and never comes

    def forward(self, token: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(self.embed(token), h)
        return self.output(h).log_softmax(1), h


def _greedy(step: _Speller, token: Tensor, h: Tensor) -> Tensor:
    tokens = []
    for _ in range(_LENGTH):
        log_probs, h = step(token, h)
        tokens.append(token := log_probs.argmax(1))
    return torch.stack(tokens, 1)


@threads(1)
@torch.no_grad()
def measure(effort: Effort) -> Table:
    rows = []
    for (width, batch), targets in _TARGETS.items():
        step, first, init = _Speller(width), torch.ones(batch).long(), torch.randn(batch, width)
        for beam, target in zip((1, 4), targets, strict=True):
            search = partial(up.beam_search, beam=beam) if beam > 1 else up.generate
            runs = {
                "ours": partial(search, step, first, init, eos=0, max_length=_LENGTH),
                "loop": partial(_greedy, step, first.repeat(beam), init.repeat(beam, 1)),
            }
            ours, loop = (seconds / _LENGTH for seconds in race(runs, effort).values())
            case = f"{'a beam of 4' if beam > 1 else 'greedy'}, width {width}, batch {batch}"
            rows.append(speed_up_row(case, [ours, loop], loop / ours, target))
    return Table(["Case", "unpadded", "Python loop", "Speed-up"], rows)
