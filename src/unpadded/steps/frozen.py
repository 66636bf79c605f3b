"""`FrozenStep`."""

from __future__ import annotations

import io
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from unpadded._tracing import is_graphing, one_node
from unpadded._tree import flatten
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments
from unpadded.compiler.refusal import Refusal
from unpadded.export import FrozenProgram, step_file
from unpadded.steps.compiling import compiling, lock
from unpadded.steps.flat_step import FlatStep, single_step_call
from unpadded.steps.frames import MAX_TOKENS, Form, key_and_leaves
from unpadded.steps.frozen_runner import FrozenRunner
from unpadded.steps.graphs import GraphBatch, run_in_graph
from unpadded.steps.reach import Sealed
from unpadded.steps.search import store

MAX_FORMS = 256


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

    never_changes = True

    def __init__(self, program: FrozenProgram) -> None:
        """:meta private:"""
        self.runner, self.precision = FrozenRunner(program), program.precision
        self.__qualname__ = program.interface.name
        self.forms: dict[Hashable, Form] = {}

    def __call__(self, x: Any, state: Any, static: Any = None) -> tuple[Any, Any]:
        """One frame: a step for each row. Returns `(y, state)`."""
        if is_graphing():
            return _frame_in_graph(self, x, state, static)
        key, leaves = key_and_leaves(x, state, static)
        form = self.forms.get(key)
        return (form and form.run(leaves)) or self._checked_frame(x, state, static, key)

    def _checked_frame(self, x: Any, state: Any, static: Any, key: Hashable) -> tuple[Any, Any]:
        (step, batch, leaves), loop = (
            single_step_call(self, x, state, static),
            self.runner.frame_loop,
        )
        results = self.runner.run(step, batch, leaves, loop)
        if key:
            self.remember(key, loop, batch, step.trees, leaves, [batch.tokens])
        return step.build(*results)

    def remember(self, key: Hashable, loop: Any, batch: Batch, *call: Any) -> None:
        """Keeps the form of a call that has passed every check, so that the next need not.

        :meta private:
        """
        is_plain = self.runner.program.has_plain_frames and self.runner.boundary.is_direct
        if is_plain and 0 < batch.tokens <= MAX_TOKENS:
            with lock:
                store(self.forms, key, Form(self.runner, loop, batch, *call), MAX_FORMS)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load`, atomically. It holds no pickle and no machine code."""
        content = self._to_bytes()
        step_file.write_atomically(Path(path), content)

    def export_c(self, folder: str | os.PathLike[str], name: str, cpu: str | None = None) -> None:
        """Writes `name.h` and `name.o` into `folder`, for a C or C++ program.

        The object holds the weights, and needs only the C library. The header documents its
        functions: `name_scan`, `name_step` and `name_workspace_bytes`.

        Args:
            folder: It is made if it is missing.
            name: A C identifier, which every symbol starts with.
            cpu: LLVM's name for a processor, such as `"x86-64-v3"` or `"cortex-a76"`. The default
                is this machine's.
        """
        from unpadded.export.c import export_c  # which needs LLVM

        with compiling():
            export_c(self.runner.program, Path(folder), name, cpu)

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


@one_node
def _frame_in_graph(frozen: FrozenStep, x: Any, state: Any, static: Any) -> tuple[Any, Any]:
    if not is_graphing():
        return frozen(x, state, static)
    parts, trees = zip(*map(flatten, (x, state, static)), strict=True)
    step, leaves = FlatStep(frozen, trees), Arguments(*parts)
    offsets = torch.arange(leaves.xs[0].shape[0] + 1, device="cpu")
    return step.build(*run_in_graph(step, GraphBatch(offsets, False, leaves.xs[0].device), leaves))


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
