"""What both forms of the Triton backend are asked to do, and what they answer with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unpadded.compiler.ir import Node


class LoopBody(NamedTuple):
    """The work that stays in the time loop. None of its nodes is empty."""

    given: list[Node]  # read: one row, or a row for each rank or each slot, as the rate says
    states: dict[Node, Node]  # each with its next value
    collected: list[Node]  # written: a row for each slot
    totals: list[Node]  # written: a row for each rank, with its sequence's share
    is_backward: bool


class Inputs(NamedTuple):
    """Contiguous tensors of `[rows, size]`, with the sequences ranked longest first."""

    sizes: Sequence[int]  # how many sequences run at each step
    sequences: int
    device: torch.device
    tensors: Mapping[Node, Tensor]  # of what is given, and of the first states


class Outputs(NamedTuple):
    """Tensors of `[rows, size]`, in the order of the nodes in `LoopBody`."""

    last: list[Tensor]
    collected: list[Tensor]
    shares: list[Tensor]
