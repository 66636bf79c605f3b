"""Running a staged loop with its steps in one Triton kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch, TimeMajor
from unpadded.backends.torch_ops import TorchLoop
from unpadded.backends.triton import jit
from unpadded.backends.triton.kernel import Kernel
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.evaluate import Values, division_error, flat, index_error
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop


class TritonLoop(TorchLoop):
    """What is hoisted or sunk runs as in the `torch` backend. Only the steps differ."""

    def __init__(self, loop: Loop) -> None:
        jit.import_triton()
        if any(node.ragged_axis for node in loop.nodes):
            raise Refusal("reads a ragged static input, which the Triton kernel cannot express")
        super().__init__(loop)
        collected = [node for node in self._collected if node.size]
        self.kernel = Kernel(loop, self._during.reads, collected, self._during.totals)

    def source(self) -> str:
        return self.kernel.text

    @staticmethod
    def refusal_on(device: torch.device) -> Refusal | None:
        """Why the kernel cannot run on `device`, if it cannot. Triton must be installed."""
        if device.type == "cuda" or (device.type == "cpu" and jit.is_interpreted()):
            return None
        action = f"runs on {device}, and the Triton kernel only on a CUDA device"
        action += " (or, slowly and for testing, on the CPU with TRITON_INTERPRET=1)"
        return Refusal(action, "Move the model and its inputs to a GPU")

    def __call__(
        self,
        batch: Batch,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        saved: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        try:
            return super().__call__(batch, inputs, shapes, saved)
        except Refusal as too_wide:  # only a launch finds out what this card has room for
            raise too_wide.as_error("this step", "triton", "torch") from None

    def _run_steps(
        self, layout: TimeMajor, first: list[Tensor], fixed: Values, values: Values, totals: Values
    ) -> list[Tensor]:
        kernel, sequences, tokens = self.kernel, len(layout.order), len(layout.slots)
        arrays, device = kernel.arrays, layout.order.device

        def given(node: Node) -> Tensor:
            if node.rate is Rate.SEQUENCE:
                return fixed[node][layout.order].contiguous()
            return (flat(values[node], tokens) if node.varies else fixed[node]).contiguous()

        def empty(node: Node, rows: int) -> Tensor:
            return torch.empty(rows, node.size, dtype=node.dtype, device=device)

        initial = dict(zip(self.loop.states, first, strict=True))
        last = {node: empty(node, sequences) for node in initial}
        collected = {node: empty(node, tokens) for node in self._collected}
        shares = {node: empty(node, sequences) for node in arrays.totals}
        programs = -(-sequences // kernel.launch.rows)
        tables = _tables(layout.sizes, sequences, programs * kernel.launch.rows, len(kernel.checks))
        lengths, starts, faults = (torch.from_numpy(table).to(device) for table in tables)
        arguments = [lengths, starts, faults, *map(given, arrays.given)]
        arguments += [initial[node].contiguous() for node in arrays.first]
        arguments += [last[node] for node in arrays.last]
        arguments += [*(collected[node] for node in arrays.collected), *shares.values()]
        jit.launch(kernel, programs, arguments)
        if kernel.checks:
            _raise_first_fault(kernel.checks, faults.tolist())

        values |= collected
        for node, share in shares.items():
            totals[node] += share[layout.ranks] if node.rate is Rate.SEQUENCE else share.sum(0)
        return list(last.values())


def _tables(sizes: list[int], sequences: int, rows: int, checks: int) -> list[np.ndarray]:
    """The kernel's `lengths`, `starts` and `faults`, from how many sequences run at each step."""
    running = np.array(sizes, dtype=np.int64)
    lengths = np.searchsorted(-running, -np.arange(rows)).astype(np.int64)
    lengths[sequences:] = -1
    return [lengths, running.cumsum() - running, np.zeros(max(checks, 1), dtype=np.int64)]


def _raise_first_fault(checks: Sequence[Node], faults: Sequence[int]) -> None:
    for node, fault in zip(checks, faults, strict=True):
        if fault and node.is_map("check_index"):
            raise index_error(fault, int(node.args[1].number))
        if fault:
            raise division_error()
