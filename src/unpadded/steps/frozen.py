"""`FrozenStep`."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from unpadded import _torch
from unpadded._tree import Tree, flatten
from unpadded.compiler.record import Arguments, is_intercepting
from unpadded.compiler.refusal import Refusal
from unpadded.export import FrozenProgram, step_file
from unpadded.steps.flat_step import single_step_call, uncompiled
from unpadded.steps.frozen_runner import FrozenRunner, failed_check
from unpadded.steps.reach import Sealed
from unpadded.steps.search import store

MAX_FORMS = 256
_traits = attrgetter("__class__", "shape", "dtype", "is_cpu", "layout")
_is_compiling = torch.compiler.is_dynamo_compiling


class _Form(NamedTuple):
    """What has been worked out for the frames that have the same trees, shapes and dtypes."""

    launch: Callable[[list[int], Sequence[Tensor]], None]
    order: Sequence[int]  # where the call has each of the program's arguments
    makers: Sequence[Callable[[], Tensor]]  # of the program's results
    states: Sequence[int]  # where those have each of the call's states
    ys: slice


class FrozenStep(Sealed):
    """A step for inference, with packed weights of its own. `freeze` and `load` make one.

    >>> cell = torch.nn.Linear(4, 4)
    >>> x, h = torch.ones(1, 4), torch.zeros(1, 4)
    >>> frozen = up.compile(lambda x, h: (h, cell(x + h).tanh()), x, h).freeze(precision="int8")
    >>> y, h = frozen(x, h)
    >>> frozen
    FrozenStep(<lambda>, precision="int8")

    It may be given to `scan`, `generate` and `beam_search`. Its results are new tensors that have
    no gradient, and a row's result does not depend on the other rows. Any number of threads may
    call it at once. It can be copied and pickled.
    """

    def __init__(self, program: FrozenProgram) -> None:
        """:meta private:"""
        self.runner, self.precision = FrozenRunner(program), program.precision
        self.__qualname__ = program.interface.name
        self._y_tree, self._has_error_flag = program.interface.y_tree, program.has_error_flag
        self._forms: dict[Hashable, _Form] = {}

    def __call__(self, x: Any, state: Any, static: Any = None) -> tuple[Any, Any]:
        """One frame: a step for each row, on the calling thread. Returns `(y, state)`."""
        if _is_compiling():
            return uncompiled(FrozenStep.__call__)(self, x, state, static)
        if is_intercepting() or _torch.is_transforming():
            self.runner.check_unwatched()
        (leaves, x_tree), (states, state_tree) = flatten(x), flatten(state)
        statics, static_tree = flatten(static)
        leaves += states + statics
        try:
            key = x_tree, state_tree, static_tree, *map(_traits, leaves)
        except (AttributeError, RuntimeError):  # a leaf is no plain tensor
            return self._scan_one_step(x, state, static, None)
        if (form := self._forms.get(key)) is None:
            return self._scan_one_step(x, state, static, key)

        launch, order, makers, next_states, ys = form
        if not all(map(Tensor.is_contiguous, leaves)) or any(map(Tensor.is_neg, leaves)):
            leaves = [leaf.resolve_neg().contiguous() for leaf in leaves]
        addresses = [leaves[at].data_ptr() for at in order]
        if not all(addresses):
            return self._scan_one_step(x, state, static, None)
        results = [make() for make in makers]
        launch(addresses, results)
        if self._has_error_flag and results[-1].any():
            raise failed_check(self.__qualname__)
        y = self._y_tree.build(results[ys])
        return y, state_tree.build([results[at] for at in next_states])

    def _scan_one_step(self, x: Any, state: Any, static: Any, key: Hashable) -> tuple[Any, Any]:
        """Checks everything. Later calls with this `key` need not."""
        step, batch, leaves = single_step_call(self, x, state, static)
        results = self.runner.run(step, batch, leaves, self.runner.frame_loop)
        if key and batch.tokens and self.runner.has_plain_frames:
            store(self._forms, key, self._form(step.trees, leaves, batch.tokens), MAX_FORMS)
        return step.build(*results)

    def _form(self, trees: Sequence[Tree], leaves: Arguments[Any], rows: int) -> _Form:
        interface, loop = self.runner.program.interface, self.runner.frame_loop
        numbers = iter(range(len(leaves.leaves)))
        given = ([next(numbers) for _ in part] for part in leaves)
        order = Arguments(*map(Tree.reorder, interface.trees, trees, given))
        makers = [
            partial(
                torch.empty(0, dtype=leaf.dtype, device="cpu").new_empty, (rows, *leaf.features)
            )
            for leaf in self.runner.result_types
        ]
        states = trees[1].reorder(interface.trees[1], range(len(leaves.states)))
        ys = slice(len(states), len(states) + len(interface.ys))
        return _Form(partial(loop.step, loop.prepare(rows)), order.leaves, makers, states, ys)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load`, atomically. It holds no pickle and no machine code."""
        content = self._to_bytes()
        step_file.write_atomically(Path(path), content)

    def _to_bytes(self) -> bytes:
        try:
            content = step_file.to_bytes(self.runner.program)
            step_file.read(io.BytesIO(content))  # so that no file is written that would be refused
        except ValueError as error:
            raise ValueError(f"{self.__qualname__} cannot be saved: {error}.") from None
        return content

    def source(self) -> str:
        """The loop as LLVM IR."""
        return str(self.runner.loop.source())

    def __repr__(self) -> str:
        return f'FrozenStep({self.__qualname__}, precision="{self.precision}")'

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self._to_bytes(),)

    def __copy__(self) -> FrozenStep:
        return self

    def __deepcopy__(self, memo: object) -> FrozenStep:
        return self


def load(path: str | os.PathLike[str]) -> FrozenStep:
    """Reads what `FrozenStep.save` wrote, and compiles it for this processor.

    The step's Python is not needed. The program is verified first, so a file from anywhere is safe
    to open. Arguments are matched by key and position, and the state comes back in the containers
    that it was given in.

    Raises:
        ValueError: The file is damaged, or is past a limit, or is of a newer format.
    """
    with open(os.fspath(path), "rb") as file:
        return _read(file, os.fspath(path))


def from_bytes(content: bytes) -> FrozenStep:
    """Pickles name this function."""
    return _read(io.BytesIO(content), "The pickled step")


def _read(file: BinaryIO, name: str) -> FrozenStep:
    try:
        return FrozenStep(step_file.read(file))
    except (MemoryError, OSError):  # no fault of the file's
        raise
    except Refusal as refusal:
        raise ValueError(f"{name} cannot be loaded: it {refusal.action:.300}.") from None
    except ValueError as error:
        raise ValueError(f"{name} cannot be loaded: {error}.") from None
    except Exception as error:
        reason = f"its program is malformed ({type(error).__name__}: {error!s:.200})"
        raise ValueError(f"{name} cannot be loaded: {reason}.") from None
