"""Steps with a few numbers of state, against JAX, which must be seen to compute the same."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import unpadded as up
from benchmarks.passes import MODES, race_passes, trainable
from benchmarks.peers import narrow_steps
from benchmarks.peers.worker import solve_all
from benchmarks.report.table import NOT_MEASURED, Row, Table, duration, speed_up_row
from benchmarks.timing import Effort, in_fresh_process

# Sequences and steps.
SIZES = {"catchment": (671, 730), "advantage": (4096, 128), "hidden_markov": (256, 1000)}


def problem(name: str) -> tuple[Any, Any, Any]:
    """The arguments of `scan`."""
    size, width = SIZES[name], narrow_steps.HIDDEN_STATES
    if name == "hidden_markov":
        xs, init = [-torch.rand(*size, width)], (torch.full((size[0], width), 1 / width),)
    else:
        xs, init = [8 * torch.rand(size), torch.randn(size)], (torch.ones(size[0]),) * 2
    return partial(getattr(narrow_steps, name), torch), tuple(map(trainable, xs)), init


def measure(effort: Effort) -> Table:
    tasks, seconds, results = {}, {}, {}
    for name in SIZES:
        step, xs, init = problem(name)
        forward = partial(lambda *given: up.scan(*given, backend="native")[0], step, xs, init)
        arrays = (tuple(t.detach().numpy() for t in part) for part in (xs, init))
        tasks |= dict.fromkeys(((name, mode) for mode in MODES), (name, *arrays))
        results[name, "inference"] = forward().detach()
        results[name, "training"] = torch.autograd.grad(forward().sum(), xs[0])[0]
        for mode, is_training in MODES.items():
            seconds[name, mode] = race_passes([{"ours": forward}], is_training, effort)["ours"]
    answers = {}
    if find_spec("jax"):
        answers = in_fresh_process(solve_all, "jax_narrow", tasks, effort, 0, has_torch=False)
    rows = []
    for key, ours in seconds.items():
        label = ", ".join(key)
        if answer := answers.get(key):
            np.testing.assert_allclose(answer.result, results[key], 1e-3, 1e-3, err_msg=label)
            rows.append(speed_up_row(label, [ours, answer.seconds], answer.seconds / ours, 1))
        else:
            rows.append(Row(label, [duration(ours), NOT_MEASURED, ""], "≥ 1x"))
    return Table(["Case", "unpadded", "JAX", "Speed-up"], rows)
