"""A loop whose weights never change, so that they are packed once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.backends.cpu import buffers
from unpadded.backends.cpu.launch import run_to_the_end
from unpadded.backends.cpu.native import NativeLoop
from unpadded.backends.cpu.panels import with_panels
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.target import host
from unpadded.backends.cpu.threads import ALONE
from unpadded.compiler.ir.evaluate import Values
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.inference import work_out


class PackedLoop(NativeLoop):
    """Its last inputs are its own `weights`.

    `known` has the value of each weight of `loop`. It is given what is packed, for others to share.
    """

    def __init__(self, loop: Loop, known: Values, is_single_step: bool = False) -> None:
        super().__init__(loop, is_single_step)
        plan = self._plan
        self.weights = work_out(plan.folded, known)
        known.update(zip(plan.folded, self.weights, strict=True))
        self._workspaces: list[buffers.Buffer] = []  # that no frame is using
        self._rounds = itertools.count()

    def _planned(self, loop: Loop, is_single_step: bool) -> KernelPlan:
        return KernelPlan(with_panels(loop, host()), True, is_single_step)

    def runs_alone(self, batch: Batch) -> bool:
        """Whether a `launcher` would do for this batch what a call does."""
        return not self.tensors.prologue and self.split(batch) == ALONE

    def launcher(self, batch: Batch) -> Callable[[list[int], Sequence[Tensor]], None]:
        """Runs batches like this one on the calling thread, from the addresses of the inputs into
        the results. It checks nothing, and the loop may have no prologue."""
        blank, weights = self.frame(batch, ALONE), [weight.data_ptr() for weight in self.weights]
        nbytes = blank.workspace_bytes
        workspaces, rounds, address_of = self._workspaces, self._rounds, Tensor.data_ptr

        def launch(inputs: list[int], results: Sequence[Tensor]) -> None:
            try:
                workspace = workspaces.pop()
            except IndexError:
                workspace = buffers.take(nbytes)
            if workspace.nbytes < nbytes:
                workspace = buffers.take(nbytes)
            addresses = [*inputs, *weights, *map(address_of, results)]
            frame = blank.filled(batch, addresses, workspace.address, 0, next(rounds))
            run_to_the_end(self._kernel, frame)
            workspaces.append(workspace)

        return launch
