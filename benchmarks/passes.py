"""Forward passes over one batch, ours and the usual ones, and a race between them.

A peer's input is packed or padded before the clock starts. Our `Ragged` is built on the clock.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import unpadded as up
from benchmarks.peak import multiply_adds
from benchmarks.timing import Effort, Run, race

Forward = Callable[[], Tensor]
MODES = {"training": True, "inference": False}


def run(forwards: Sequence[Forward], is_training: bool) -> None:
    with torch.set_grad_enabled(is_training):
        for forward in forwards:
            y = forward()
            if is_training:
                y.backward(torch.ones_like(y))


def race_passes(
    batches: Sequence[Mapping[str, Forward]], is_training: bool, effort: Effort, **others: Run
) -> dict[str, float]:
    """The seconds that each contestant takes for one batch, on average.

    Each of the `others` stands for all the batches.
    """
    runs = {name: partial(run, [b[name] for b in batches], is_training) for name in batches[0]}
    return {name: seconds / len(batches) for name, seconds in race(runs | others, effort).items()}


def trainable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    items = [map_tensors(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def scanned(
    cell: nn.Module, xs: Any, lengths: list[int], compiled: Any = None, backend: str = "native"
) -> Forward:
    xs = map_tensors(trainable, xs)

    def forward() -> Tensor:
        ragged = map_tensors(lambda x: up.Ragged.from_lengths(x, lengths), xs)
        init = cell.init_state(len(lengths), torch.float32)
        return up.scan(compiled or cell, ragged, init, backend=backend)[0].values

    return forward


def ragged_layer(layer: nn.Module, xs: Tensor, lengths: list[int]) -> Forward:
    xs = trainable(xs)
    return lambda: layer(up.Ragged.from_lengths(xs, lengths))[0].values


def packed_layer(layer: nn.RNNBase, xs: Tensor, lengths: list[int]) -> Forward:
    packed = pack_sequence(xs.split(lengths), enforce_sorted=False)
    packed.data.requires_grad_()
    return lambda: layer(packed)[0].data


def padded_layer(layer: nn.RNNBase, xs: Tensor, lengths: list[int]) -> Forward:
    padded = trainable(pad_sequence(xs.split(lengths)))
    return lambda: layer(padded)[0]


def at_the_peak(layer: nn.RNNBase, tokens: int, is_training: bool) -> Run:
    """The layer's multiply-adds on the real tokens. A backward pass has twice as many again."""
    weights = layer.weight_ih_l0.numel() + layer.weight_hh_l0.numel()
    return multiply_adds(tokens * weights * (3 if is_training else 1))


def python_loop(cell: nn.Module, xs: Any, lengths: list[int]) -> Forward:
    """A loop over a packed batch, which shrinks as sequences end. The result is in packed order."""
    order = pack_sequence(torch.arange(sum(lengths)).split(lengths), enforce_sorted=False)
    packed, sizes = map_tensors(lambda x: trainable(x[order.data]), xs), order.batch_sizes.tolist()

    def forward() -> Tensor:
        # Split once: a slice at every step would make the backward pass quadratic.
        pieces = map_tensors(lambda x: x.split(sizes), packed)
        steps = zip(*pieces, strict=True) if isinstance(packed, tuple) else pieces
        state, running, ys = cell.init_state(sizes[0], torch.float32), sizes[0], []
        for x, rows in zip(steps, sizes, strict=True):
            if rows < running:
                state, running = map_tensors(lambda leaf, rows=rows: leaf[:rows], state), rows
            y, state = cell(x, state)
            ys.append(y)
        return torch.cat(ys)

    return forward
