"""Connectionist temporal classification."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.layers.indexing import plain_ids, topk
from unpadded.fluid.layers.lod import only_tokens
from unpadded.fluid.op_types import defines
from unpadded.fluid.values import Value, levels_of, rows_of, sequences, unpadded
from unpadded.fluid.variable import Spec, Variable, check_variable


def warpctc(
    input: Variable,
    label: Variable,
    blank: int = 0,
    norm_by_times: bool = False,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> Variable:
    """The loss of each sequence of logits. With lengths, the logits are `[steps, batch, classes]`.

    `norm_by_times` divides a sequence's gradient by its length, and leaves the loss as it is.
    """
    inputs, spec = (
        [input, label, input_length, label_length],
        Spec((-1, 1), check_variable(input, "input").dtype),
    )
    return apply(_loss, *inputs, spec=spec, blank=blank, norm_by_times=norm_by_times)


@defines("warpctc: Logits Label LogitsLength? LabelLength? -> Loss; WarpCTCGrad", "read")
def _loss(
    logits: Value,
    labels: Value,
    steps: Value | None,
    label_lengths: Value | None,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
) -> Tensor:
    logits = logits if steps is None else unpadded(rows_of(logits).transpose(0, 1), steps)
    x, y = (levels_of(sequences(value))[-1] for value in (logits, unpadded(labels, label_lengths)))
    targets, classes = plain_ids(y.flat_values), x.flat_values.shape[-1]
    if ((targets < 0) | (targets >= classes)).any():
        raise ValueError(f"A label is not one of the {classes} classes.")
    logs = x.with_flat_values(x.flat_values.log_softmax(-1)).to_padded().transpose(0, 1)
    # A label that is too long for its input costs nothing, as in Paddle.
    loss = F.ctc_loss(logs, targets, x.lengths, y.lengths, blank, "none", zero_infinity=True)
    if norm_by_times:
        loss = loss.detach() + (loss - loss.detach()) / x.lengths.clamp(min=1).to(loss)
    return loss.unsqueeze(1)


def ctc_greedy_decoder(
    input: Variable,
    blank: int,
    input_length: Variable | None = None,
    padding_value: int = 0,
    name: str | None = None,
) -> Variable | list[Variable]:
    """The best class of each step, less repeats and blanks. With `input_length`, also lengths."""
    layer, best = Layer("ctc_greedy_decoder", name), topk(input, 1)[1]
    attrs = {"blank": blank, "padding_value": padding_value}
    specs = [Spec((-1, 1), torch.int64, 1), Spec((-1, 1), torch.int64)]
    if input_length is None:
        return layer.emit(_align, [best, None], attrs, specs=specs)[0]
    specs[0] = Spec(best.shape[:2], torch.int64)
    return layer.emit(_align, [best[:, :, 0], input_length], attrs, specs=specs)


@defines("ctc_align: Input InputLength? -> Output OutputLength", "read", merge_repeated=(True,))
def _align(
    value: Value, lengths: Value | None, *, blank: int = 0, padding_value: int = 0
) -> tuple[Value, Tensor]:
    x = levels_of(sequences(unpadded(value, lengths)))[-1]
    ids = x.flat_values.flatten()
    is_new = ids != ids.roll(1)
    is_new[x.offsets[:-1][x.lengths > 0]] = True
    kept = sequences(only_tokens(x, is_new & (ids != blank)))
    counts = kept.lengths.to(x.device).unsqueeze(1)
    if lengths is None:
        return kept, counts
    width = rows_of(value).shape[1]
    return kept.to_padded(total_length=width).where(
        kept.mask(total_length=width), padding_value
    ), counts
