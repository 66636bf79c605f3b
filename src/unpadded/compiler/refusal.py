"""Saying why a step cannot be compiled, and where."""

from __future__ import annotations

import dis
import linecache
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from unpadded.errors import CompileError

_NOT_THE_USERS = ("torch", "contextlib", __name__.partition(".")[0])


class Line(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.number}"


def running_line(boundary: FrameType) -> Line | None:
    """The innermost line of the user's code that is running under the frame `boundary`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not boundary:
        if _is_the_users(frame):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def callers_level() -> int:
    """The `stacklevel` at which a warning points to the code that called the library."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and not _is_the_users(frame):
        frame, level = frame.f_back, level + 1
    return level


def _is_the_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS


def is_about_values(error: Exception) -> bool:
    """Whether an op raised `error` for the numbers that it was given, and not for their shapes."""
    signs = ("out of bounds", "out of range", "ZeroDivisionError")
    is_worded = type(error) is RuntimeError and any(sign in str(error) for sign in signs)
    return is_worded or isinstance(error, (IndexError, torch.linalg.LinAlgError))  # type: ignore[attr-defined]


def is_users_own(error: Exception) -> bool:
    """Whether `error` comes from a `raise` or an `assert` in the user's code."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not (trace and _is_the_users(trace.tb_frame)):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


class Refusal(Exception):
    """Something that the step does rules out a backend.

    `action` completes "The step ...", and `advice` completes "... to keep it compiled".
    """

    def __init__(self, action: str, advice: str | None = None, line: Line | None = None) -> None:
        super().__init__(action)
        self.action, self.advice, self.line = action, advice, line

    def __str__(self) -> str:
        if not self.line:
            return f"The step {self.action}."
        source = linecache.getline(*self.line).strip()
        return f"{self.line} {self.action}" + (f":\n    {source}" if source else ".")

    def without_frames(self) -> Refusal:
        """A traceback would keep the step, and so the model, alive."""
        return type(self)(self.action, self.advice, self.line)

    def explain(self, otherwise: str) -> str:
        """The cause, and the ways out: this refusal's own advice, or `otherwise`."""
        if self.advice:
            return f"{self}\n{self.advice} to keep it compiled, or {otherwise}."
        return f"{self}\n{otherwise[0].upper()}{otherwise[1:]}."

    def as_error(self, name: str, backend: str, fallback: str) -> CompileError:
        reason = self.explain(f'pass backend="{fallback}"')
        return CompileError(f'backend="{backend}" cannot run {name}. {reason}')


class Failure(Refusal):
    """The step raised an exception on made-up rows. It may or may not do so on the real ones."""

    @staticmethod
    def of(error: Exception) -> Failure:
        return Failure(f"fails while it is recorded ({type(error).__name__}: {error})")


class Misfit(Failure):
    """What the step returns is of the wrong shape, whatever the rows."""


class Circumstance(Refusal):
    """The call and not the step rules out compiling, so there is nothing to warn of."""
