"""A loop whose weights never change, so that they are packed once."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.backends.cpu import buffers
from unpadded.backends.cpu.kernel.frame import Header
from unpadded.backends.cpu.native import NativeLoop
from unpadded.backends.cpu.panels import with_panels
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.target import host
from unpadded.backends.cpu.threads import ALONE
from unpadded.compiler.ir.evaluate import Values
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.inference import work_out

_WORKSPACE, _FIRST_TENSOR = int(Header.WORKSPACE), len(Header)


class Prepared(NamedTuple):
    """All of a call but the addresses of its tensors and of its workspace."""

    frame: array[int]
    workspace_bytes: int


class PackedLoop(NativeLoop):
    """Its last inputs are its own `weights`.

    `known` has the value of each weight of `loop`. It is given what is packed, for others to share.
    """

    def __init__(self, loop: Loop, known: Values, is_single_step: bool = False) -> None:
        plan = KernelPlan(with_panels(loop, host()), True, is_single_step)
        super().__init__(loop, plan)
        self.weights = work_out(plan.folded, known)
        known.update(zip(plan.folded, self.weights, strict=True))
        self.has_prologue = len(plan.memory.tensors) > sum(
            map(len, (plan.loop.inputs, plan.loop.states, plan.loop.emitted))
        )
        self._addresses = [weight.data_ptr() for weight in self.weights]

    def prepare(self, rows: int) -> Prepared:
        """For one step of so many sequences, on the calling thread. There may be no prologue."""
        batch = Batch(np.arange(rows + 1), False, torch.device("cpu"), {})
        frame, workspace = self.frame(batch, ALONE, [0] * len(self._plan.memory.tensors))
        buffers.give_back(workspace)
        return Prepared(frame, self._workspace.nbytes(rows, rows, 0, 1))

    def step(self, prepared: Prepared, inputs: list[int], results: Sequence[Tensor]) -> None:
        """Nothing is checked: `inputs` are the addresses of tensors of the right sizes."""
        frame, workspace = prepared.frame[:], buffers.take(prepared.workspace_bytes)
        addresses = array("q", [*inputs, *self._addresses, *map(Tensor.data_ptr, results)])
        frame[_FIRST_TENSOR : _FIRST_TENSOR + len(addresses)] = addresses
        frame[_WORKSPACE] = workspace.address
        self._launch(frame, workspace)
