"""The persistent form: all the steps of a loop in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import lengths_by_rank
from unpadded.backends.triton import jit
from unpadded.backends.triton.arithmetic import raise_first_fault
from unpadded.backends.triton.body import Inputs, LoopBody, Outputs
from unpadded.backends.triton.kernel import Kernel
from unpadded.compiler.ir import Node


class Persistent:
    def __init__(self, body: LoopBody) -> None:
        self.kernel = Kernel(body)

    def source(self) -> str:
        return self.kernel.text

    def describe(self) -> str:
        return "persistent, in one kernel for all the steps"

    def __call__(self, inputs: Inputs) -> Outputs:
        kernel, arrays = self.kernel, self.kernel.arrays
        sizes, sequences, device, tensors = inputs

        def empty(nodes: Sequence[Node], rows: int) -> list[Tensor]:
            return [torch.empty(rows, n.size, dtype=n.dtype, device=device) for n in nodes]

        last, shares = empty(arrays.last, sequences), empty(arrays.totals, sequences)
        collected = empty(arrays.collected, sum(sizes))
        programs = -(-sequences // kernel.launch.rows)
        tables = _tables(sizes, sequences, programs * kernel.launch.rows, len(kernel.checks))
        lengths, starts, faults = (torch.from_numpy(table).to(device) for table in tables)
        read = [tensors[node] for node in (*arrays.given, *arrays.first)]
        arguments = [lengths, starts, faults, *read, *last, *collected, *shares]
        with jit.launching(device):
            jit.launch(kernel, programs, [*map(jit.pointer, arguments)])
        raise_first_fault(kernel.checks, faults)
        return Outputs(last, collected, shares)


def _tables(sizes: Sequence[int], sequences: int, rows: int, checks: int) -> list[np.ndarray]:
    """The kernel's `lengths`, `starts` and `faults`, from how many sequences run at each step."""
    running = np.array(sizes, dtype=np.int64)
    lengths = lengths_by_rank(running, rows)
    lengths[sequences:] = -1
    return [lengths, running.cumsum() - running, np.zeros(max(checks, 1), dtype=np.int64)]
