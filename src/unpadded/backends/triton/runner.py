"""Running a staged loop with its steps in Triton kernels, in whichever form it fits."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from unpadded._cached import cached
from unpadded.backends.batch import TimeMajor
from unpadded.backends.torch_ops import TorchLoop
from unpadded.backends.triton import jit
from unpadded.backends.triton.body import Inputs, LoopBody, Outputs
from unpadded.backends.triton.elementwise import TYPES
from unpadded.backends.triton.persistent import Persistent
from unpadded.backends.triton.stepwise import Stepwise
from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.ir.evaluate import Values, flat
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop

_FORMS = ("auto", "stepwise")


class TritonLoop(TorchLoop):
    """What is hoisted or sunk runs as in the `torch` backend. Only the steps differ."""

    def __init__(self, loop: Loop) -> None:
        jit.import_triton()
        if any(node.ragged_axis for node in loop.nodes):
            raise Refusal("reads a ragged static input, which the Triton kernel cannot express")
        super().__init__(loop)
        reads = [node for node in self._during.reads if node not in loop.states]
        given = [node for node in reads if node.size and node.kind != "constant"]
        states = {s: n for s, n in zip(loop.states, loop.next_states, strict=True) if s.size}
        collected, totals = [n for n in self._collected if n.size], list(self._during.totals)
        for node in (*given, *states, *ancestors([*states.values(), *collected, *totals], given)):
            if node.dtype not in TYPES:
                action = f"computes in {node.dtype}, which the Triton kernel does not support"
                raise Refusal(action, "Use another dtype")
        self._body = LoopBody(given, states, collected, totals, loop.is_backward)
        self._fitting: Persistent | Stepwise
        self._obstacle: Refusal | None = None  # to the persistent form
        try:
            self._fitting = Persistent(self._body)
        except Refusal as obstacle:
            self._go_stepwise(obstacle)

    @property
    def form(self) -> Persistent | Stepwise:
        asked = os.environ.get("UNPADDED_TRITON_FORM") or "auto"
        if asked not in _FORMS:
            raise ValueError(f"UNPADDED_TRITON_FORM must be auto or stepwise, but is {asked!r}.")
        return self._stepwise if asked == "stepwise" else self._fitting

    def source(self) -> str:
        return self.form.source()

    def describe(self) -> list[str]:
        """Lines for `explain`: the form that runs, and what ruled out the other."""
        reasons = [f"{'because:':17}{self._obstacle}"] if self._obstacle else []
        return [f"{'form:':17}{self.form.describe()}", *reasons]

    @staticmethod
    def refusal_on(device: torch.device) -> Refusal | None:
        """Why the kernel cannot run on `device`, if it cannot. Triton must be installed."""
        if device.type == "cuda" or (device.type == "cpu" and jit.is_interpreted()):
            return None
        action = f"runs on {device}, and the Triton kernel only on a CUDA device"
        action += " (or, slowly and for testing, on the CPU with TRITON_INTERPRET=1)"
        return Refusal(action, "Move the model and its inputs to a GPU")

    @cached
    def _stepwise(self) -> Stepwise:
        return Stepwise(self._body)

    def _go_stepwise(self, obstacle: Refusal) -> None:
        self._fitting, self._obstacle = self._stepwise, obstacle.without_frames()

    def _run_steps(
        self, layout: TimeMajor, first: list[Tensor], fixed: Values, values: Values, totals: Values
    ) -> list[Tensor]:
        body, tokens = self._body, len(layout.slots)

        def given(node: Node) -> Tensor:
            if node.rate is Rate.SEQUENCE:
                return fixed[node][layout.order]
            return flat(values[node], tokens) if node.varies else fixed[node]

        states = dict(zip(self.loop.states, first, strict=True))
        tensors = {node: given(node).contiguous() for node in body.given}
        tensors |= {node: states[node].contiguous() for node in body.states}
        outputs = self._launch(
            Inputs(layout.sizes, len(layout.order), layout.order.device, tensors)
        )

        for node in self._collected:
            if not node.size:
                values[node] = layout.order.new_empty(tokens, 0, dtype=node.dtype)
        values |= zip(body.collected, outputs.collected, strict=True)
        for node, share in zip(body.totals, outputs.shares, strict=True):
            totals[node] += share[layout.ranks] if node.rate is Rate.SEQUENCE else share.sum(0)
        states |= zip(body.states, outputs.last, strict=True)
        return list(states.values())

    def _launch(self, inputs: Inputs) -> Outputs:
        if isinstance(form := self.form, Persistent):
            try:
                return form(inputs)
            except Refusal as too_wide:  # only a launch finds out what this card has room for
                self._go_stepwise(too_wide)
        return self._stepwise(inputs)
