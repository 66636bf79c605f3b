"""The backward pass of `scan(..., checkpoint=steps)` within the operator, where autograd is off."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.compiler.ir import Rate
from unpadded.compiler.stage import Backward
from unpadded.ragged.offsets import offsets_from_lengths
from unpadded.steps.graphs.routine import Routine


def backward_in_chunks(
    routine: Routine,
    backward: Backward,
    batch: Batch,
    inputs: Sequence[Tensor],
    steps: int,
    grads: Sequence[Tensor | None],
) -> list[Tensor]:
    """Runs forward again, keeping a state every so many steps, and then back chunk by chunk."""
    loop, lengths = routine.program.forward, batch.lengths
    states = [loop.inputs.index(state) for state in loop.states]
    by_token = {at for at, node in enumerate(loop.inputs) if node.rate is Rate.TOKEN}

    def within(tokens: Tensor, given: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[tokens] if at in by_token else tensor for at, tensor in enumerate(given)]

    numbers = batch.times() // steps
    order = torch.from_numpy(numbers.argsort(kind="stable")).to(batch.device)
    chunks, inputs = [], list(inputs)
    for number, tokens in enumerate(order.split(np.bincount(numbers, minlength=1).tolist())):
        offsets = offsets_from_lengths((lengths - number * steps).clip(0, steps))
        chunk = Batch(offsets, batch.reverse, batch.device, batch.ragged_axes)
        results, saved = routine.forward(chunk, within(tokens, inputs))
        chunks.append((chunk, tokens, inputs[:], saved))
        for at, state in zip(states, results, strict=False):
            inputs[at] = state

    totals = {at: inputs[at].new_zeros(inputs[at].shape) for at in backward.targets}
    carried = [*grads[: len(states)]]
    for chunk, tokens, given, saved in reversed(chunks):
        emitted = [None if grad is None else grad[tokens] for grad in grads[len(states) :]]
        found = routine.backward(backward, chunk, within(tokens, given), saved, carried + emitted)
        for at, gradient in zip(backward.targets, found, strict=True):
            if at in states:
                totals[at] = carried[states.index(at)] = gradient
            elif at in by_token:
                totals[at][tokens] = gradient
            else:
                totals[at] += gradient
    return [*totals.values()]
