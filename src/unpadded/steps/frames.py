"""The short way from a frozen step's arguments to its kernel, for frames like an earlier one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any

from torch import Tensor

from unpadded import _torch
from unpadded._tree import Tree
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.record import Arguments
from unpadded.steps.frozen_runner import FrozenRunner, failed_check

MAX_ROWS = 1024  # past which the checks of a call cost nothing to speak of
traits = attrgetter("__class__", "shape", "dtype", "is_cpu", "layout")
_is_contiguous, _is_neg = Tensor.is_contiguous, Tensor.is_neg


class Form:
    """What holds for all frames with the same trees, and tensors with the same `traits`."""

    def __init__(
        self, runner: FrozenRunner, trees: Sequence[Tree], given: Arguments[Tensor]
    ) -> None:
        interface, leaves, rows = runner.interface, given.leaves, len(given.xs[0])
        self._name, self._has_error_flag = interface.name, runner.program.has_error_flag
        self._y_tree, self._state_tree = interface.y_tree, trees[1]
        self._launch = runner.frame_loop.launcher(rows)

        # Where the call has each of the program's arguments, and the program each of its states.
        numbers = iter(range(len(leaves)))
        places = ([next(numbers) for _ in part] for part in given)
        self._order = Arguments(*map(Tree.reorder, interface.trees, trees, places)).leaves
        self._states = trees[1].reorder(interface.trees[1], range(len(given.states)))
        self._ys = slice(len(given.states), len(given.states) + len(interface.ys))
        shapes = [((rows, *leaf.features), leaf.dtype) for leaf in runner.result_types]
        self._results = [(shape, tuple(row_major(shape)), dtype) for shape, dtype in shapes]

    def run(self, leaves: list[Tensor]) -> tuple[Any, Any] | None:
        """`None` if a tensor has no memory."""
        if not all(map(_is_contiguous, leaves)) or any(map(_is_neg, leaves)):
            leaves = [leaf.resolve_neg().contiguous() for leaf in leaves]
        addresses = [leaves[at].data_ptr() for at in self._order]
        if not all(addresses):
            return None
        results = [*starmap(_torch.empty_on_cpu, self._results)]
        self._launch(addresses, results)
        if self._has_error_flag and results[-1].any():
            raise failed_check(self._name)
        states = [results[at] for at in self._states]
        return self._y_tree.build(results[self._ys]), self._state_tree.build(states)
