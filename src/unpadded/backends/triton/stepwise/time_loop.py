"""One call of the stepwise form: its memory, and the loop that launches each step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import lengths_by_rank
from unpadded.backends.triton import jit
from unpadded.backends.triton.arithmetic import raise_first_fault
from unpadded.backends.triton.body import Inputs, LoopBody, Outputs
from unpadded.backends.triton.stepwise.kernel import StepKernel
from unpadded.backends.triton.stepwise.plan import Array
from unpadded.backends.triton.stepwise.products import BlasProduct
from unpadded.compiler.ir import Node


class TimeLoop:
    """`run` neither allocates nor waits for the device, so it can be captured as a CUDA graph.

    It starts afresh each time, from whatever the tensors of `inputs` then hold.
    """

    def __init__(
        self,
        body: LoopBody,
        arrays: Iterable[Array],
        launches: Sequence[BlasProduct | StepKernel],
        checks: Sequence[Node],
        inputs: Inputs,
    ) -> None:
        self._body, self._launches, self._checks, self.inputs = body, launches, checks, inputs
        self._faults = torch.empty(len(checks) or 1, dtype=torch.int64, device=inputs.device)
        self._tensors = {array: self._allocate(array) for array in arrays}
        self._ends_odd = torch.from_numpy(self._counts() % 2 == 1).to(inputs.device)[:, None]
        # A step cannot overwrite the state, which other programs may still be reading.
        traded = dict(self._tensors)
        for state in body.states:
            old, new = Array("state", state, state.dtype), Array("next", state, state.dtype)
            traded[old], traded[new] = traded[new], traded[old]
        self._sides = [(side, self._pointers(side)) for side in (self._tensors, traded)]

    def run(self) -> None:
        sizes, _, device, given = self.inputs
        if self._checks:
            self._faults.zero_()
        for array, tensor in self._tensors.items():
            is_cast = array.kind == "given" and tensor is not given[array.node]
            if array.kind == "share":
                tensor.zero_()
            elif is_cast or array.kind in ("state", "next"):  # a sequence may join on either side
                tensor.copy_(given[array.node])
        spans = list(zip(accumulate(sizes), sizes, strict=True))
        with jit.launching(device):
            for done, (stop, rows) in enumerate(spans[::-1] if self._body.is_backward else spans):
                tensors, pointers = self._sides[done % 2]
                for launch in self._launches:
                    if isinstance(launch, BlasProduct):
                        launch.run(tensors, stop - rows, rows)
                    else:
                        jit.launch(launch, rows * launch.blocks, [*pointers[launch], stop - rows])

    def outputs(self) -> Outputs:
        raise_first_fault(self._checks, self._faults)
        body, found = self._body, {(a.kind, a.node): t for a, t in self._tensors.items()}
        return Outputs(
            [found["next", n].where(self._ends_odd, found["state", n]) for n in body.states],
            [found["collected", node] for node in body.collected],
            [found["share", node] for node in body.totals],
        )

    def _allocate(self, array: Array) -> Tensor:
        sizes, sequences, device, given = self.inputs
        if array.kind == "given":
            tensor = given[array.node]
            is_cast = tensor.dtype is not array.dtype
            return torch.empty_like(tensor, dtype=array.dtype) if is_cast else tensor
        rows = sum(sizes) if array.is_by_slot else sequences
        return torch.empty(rows, array.node.size, dtype=array.dtype, device=device)

    def _pointers(self, tensors: Mapping[Array, Tensor]) -> dict[StepKernel, list[Tensor]]:
        return {
            kernel: [self._faults, *(jit.pointer(tensors[array]) for array in kernel.arrays)]
            for kernel in self._launches
            if isinstance(kernel, StepKernel)
        }

    def _counts(self) -> np.ndarray:
        """For each rank, how many steps the loop has taken when its sequence ends."""
        sizes, sequences, _, _ = self.inputs
        if self._body.is_backward:
            return np.full(sequences, len(sizes))
        return lengths_by_rank(sizes, sequences)
