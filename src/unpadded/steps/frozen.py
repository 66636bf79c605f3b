"""`FrozenStep`."""

from __future__ import annotations

import io
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from unpadded.backends.batch import Batch
from unpadded.compiler.refusal import Refusal
from unpadded.export import FrozenProgram, step_file
from unpadded.steps.compiling import lock
from unpadded.steps.flat_step import single_step_call, uncompiled
from unpadded.steps.frames import MAX_TOKENS, Form, key_and_leaves
from unpadded.steps.frozen_runner import FrozenRunner
from unpadded.steps.reach import Sealed
from unpadded.steps.search import store

MAX_FORMS = 256
_is_compiling = torch.compiler.is_dynamo_compiling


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
        self.forms: dict[Hashable, Form] = {}

    def __call__(self, x: Any, state: Any, static: Any = None) -> tuple[Any, Any]:
        """One frame: a step for each row. Returns `(y, state)`."""
        if _is_compiling():
            return uncompiled(FrozenStep.__call__)(self, x, state, static)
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
        if self.runner.has_plain_frames and 0 < batch.tokens <= MAX_TOKENS:
            with lock:
                store(self.forms, key, Form(self.runner, loop, batch, *call), MAX_FORMS)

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
