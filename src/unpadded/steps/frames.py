"""The short way from a frozen step's arguments to its kernel, for calls like an earlier one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any

from torch import Tensor

from unpadded import _torch
from unpadded._tree import Tree, flatten
from unpadded.backends.batch import Batch
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.record import Arguments
from unpadded.steps.frozen_runner import FrozenRunner, failed_check

MAX_TOKENS = 4096  # past which the checks of a call cost nothing to speak of
_traits = attrgetter("__class__", "shape", "dtype", "is_cpu", "layout")
_is_contiguous, _is_neg = Tensor.is_contiguous, Tensor.is_neg


def key_and_leaves(x: Any, state: Any, static: Any) -> tuple[Hashable, list[Any]]:
    """The key of a call's form is `None` if it has none."""
    (leaves, x_tree), (states, state_tree) = flatten(x), flatten(state)
    statics, static_tree = flatten(static)
    leaves += states + statics
    try:
        key = x_tree, state_tree, static_tree, *map(_traits, leaves)
    except (AttributeError, RuntimeError):  # a leaf is no plain tensor
        return None, leaves
    return None if _torch.is_transforming() else key, leaves


class Form:
    """What holds for all calls with the same key. Each y has the leading axes `tokens`."""

    def __init__(
        self,
        runner: FrozenRunner,
        loop: Any,
        batch: Batch,
        trees: Sequence[Tree],
        given: Arguments[Tensor],
        tokens: Sequence[int],
    ) -> None:
        interface, leaves = runner.interface, given.leaves
        self._name, self._has_error_flag = interface.name, runner.program.has_error_flag
        self._checks = runner.program.checks
        self._y_tree, self._state_tree = interface.y_tree, trees[1]
        self._launch = loop.launcher(batch)

        # Where the call has each of the program's arguments, and the program each of its states.
        numbers = iter(range(len(leaves)))
        places = ([next(numbers) for _ in part] for part in given)
        self._order = Arguments(*map(Tree.reorder, interface.trees, trees, places)).leaves
        self._states = trees[1].reorder(interface.trees[1], range(len(given.states)))
        self._ys = slice(len(given.states), len(given.states) + len(interface.ys))
        shapes = [
            ((*(tokens[:1] if at < len(given.states) else tokens), *leaf.features), leaf.dtype)
            for at, leaf in enumerate(runner.result_types)
        ]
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
            raise failed_check(self._name, self._checks)
        states = [results[at] for at in self._states]
        return self._y_tree.build(results[self._ys]), self._state_tree.build(states)
