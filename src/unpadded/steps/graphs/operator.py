"""The operators `unpadded::scan` and `unpadded::scan_backward`.

Their `program` is the text of one, in an exported graph. Under `torch.compile` it is only a key,
since that graph stays in this process. Saved graphs name these schemas, so they must not change.
"""

from __future__ import annotations

import functools
import hashlib
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.backends.invariants import without_autocast
from unpadded.export.graph_program import from_text
from unpadded.ragged.offsets import checked_copy
from unpadded.steps.graphs.checkpoint import backward_in_chunks
from unpadded.steps.graphs.routine import Routine

Tensors = list[Tensor]

# The offsets are those of the tokens, and then those of each ragged axis.
_CALL = "str program, Tensor[] offsets, Tensor[] inputs, bool reverse, int checkpoint"
_library = torch.library.Library("unpadded", "DEF")
_library.define(f"scan({_CALL}) -> Tensor[]")
_library.define(f"scan_backward({_CALL}, Tensor saved, Tensor[] grads, int[] given) -> Tensor[]")
scan = torch.ops.unpadded.scan.default

_by_key: dict[str, Routine] = {}
_numbers = count()
forget = _by_key.pop


def key_for(routine: Routine) -> str:
    """Inductor keeps graphs on disk by their text, so the key tells all that their shapes need."""
    program, saved = routine.program, [*map(routine.saved_bytes, (0, 1, 0), (0, 0, 1))]
    shapes = program.features, program.differentiable, saved
    key = f"scan {next(_numbers)} {hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]}"
    _by_key[key] = routine
    return key


def _routine(program: str) -> Routine:
    return _by_key.get(program) or _loaded(program)


@functools.lru_cache(maxsize=256)
def _loaded(text: str) -> Routine:
    if not text.startswith("{"):
        raise RuntimeError(
            "This graph was traced by torch.compile in another process. Only one from torch.export "
            "carries its scans with it."
        )
    return Routine(from_text(text))


def _batch(offsets: Tensors, first: Tensor, reverse: bool) -> Batch:
    """A runner checks the sizes of its inputs against these offsets."""
    own, *axes = (cuts.cpu() for cuts in offsets)
    if any(cuts.shape != own.shape for cuts in axes):
        raise ValueError("A ragged static must have a sequence for each sequence of xs.")
    ragged = {axis: checked_copy(cuts, int(cuts[-1])) for axis, cuts in enumerate(axes, 1)}
    return Batch(checked_copy(own, len(first)), reverse, first.device, ragged)


def _forward(program: str, offsets: Tensors, inputs: Tensors, reverse: bool, _: int) -> Tensors:
    """The states, the ys, and what is saved for the backward pass."""
    batch = _batch(offsets, inputs[0], reverse)
    with without_autocast(batch.device):
        results, saved = _routine(program).forward(batch, inputs)
    return [*results, saved]


def _fake_forward(program: str, offsets: Tensors, inputs: Tensors, *_: Any) -> Tensors:
    routine, tokens, sequences = _routine(program), inputs[0].shape[0], offsets[0].shape[0] - 1
    loop, shapes = routine.program.forward, routine.shapes(sequences, tokens)
    pairs = zip([*loop.states, *loop.emitted], shapes, strict=False)
    saved = offsets[0].new_empty(routine.saved_bytes(tokens, sequences), dtype=torch.uint8)
    return [*(inputs[0].new_empty(shape, dtype=node.dtype) for node, shape in pairs), saved]


def _backward(program: str, offsets: Tensors, inputs: Tensors, *rest: Any) -> Tensors:
    """`grads` are of those results for which `given` is true."""
    reverse, checkpoint, saved, grads, given = rest
    routine, batch, present = _routine(program), _batch(offsets, inputs[0], reverse), iter(grads)
    backward = routine.backward_for(given, checkpoint > 0)
    grads = [next(present) if is_given else None for is_given in given]
    with without_autocast(batch.device):
        if checkpoint:
            return backward_in_chunks(routine, backward, batch, inputs, checkpoint, grads)
        return routine.backward(backward, batch, inputs, saved, grads)


def _fake_backward(program: str, offsets: Tensors, inputs: Tensors, *rest: Any) -> Tensors:
    _, checkpoint, _, _, given = rest
    targets = _routine(program).backward_for(given, checkpoint > 0).targets
    return [inputs[at].new_empty(inputs[at].shape) for at in targets]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.program, offsets, tensors, ctx.reverse, ctx.checkpoint = inputs
    ctx.levels, ctx.wanted = len(offsets), {at for at, t in enumerate(tensors) if t.requires_grad}
    ctx.save_for_backward(output[-1], *offsets, *tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    routine, (saved, *tensors) = _routine(ctx.program), ctx.saved_tensors
    if not (routine.program.backward and ctx.wanted <= {*routine.program.differentiable}):
        raise RuntimeError(
            f"The scan of {routine.program.name} was exported without this gradient: under "
            "torch.no_grad(), with a weight that did not ask for one, or with an op on weights "
            "that has no lowering, as weight_norm has. Work such a weight out before the scan."
        )
    if torch.is_grad_enabled():
        raise RuntimeError("A scan in a graph has no second derivative. Run the model itself.")
    offsets, inputs = tensors[: ctx.levels], tensors[ctx.levels :]
    given = [int(grad is not None) for grad in grads[:-1]]
    gradients: list[Tensor | None] = [None] * len(inputs)
    if any(given) and (targets := routine.backward_for(given, ctx.checkpoint > 0).targets):
        call = ctx.program, offsets, inputs, ctx.reverse, ctx.checkpoint
        found = torch.ops.unpadded.scan_backward(*call, saved, [*compress(grads, given)], given)
        for at, gradient in zip(targets, found, strict=True):
            gradients[at] = gradient
    return None, [None] * ctx.levels, gradients, None, None


_library.impl("scan", _forward, "CompositeExplicitAutograd")
_library.impl("scan_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("unpadded::scan", _fake_forward, lib=_library)
torch.library.register_fake("unpadded::scan_backward", _fake_backward, lib=_library)
torch.library.register_autograd(scan, _differentiate, setup_context=_keep, lib=_library)
