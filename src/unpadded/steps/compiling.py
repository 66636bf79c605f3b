"""The conditions under which anything is compiled."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

import torch

from unpadded import _torch
from unpadded.steps.progress import ProgressLine

# Nodes are interned, and observing a step patches torch: one thread compiles at a time.
lock = _torch.lock_that_survives_fork()
_progress = ProgressLine()


@contextmanager
def compiling() -> Iterator[None]:
    grad_mode = torch.is_grad_enabled()
    with (
        _interruptible(),
        lock,
        _progress.showing(),
        _torch.without_saved_tensor_hooks(),
        _torch.without_transforms(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_mode),  # which the line above has switched on
        torch.autograd.set_multithreading_enabled(False),  # or a GPU's backward runs elsewhere
    ):
        yield


@contextmanager
def _interruptible() -> Iterator[None]:
    """Raises a Ctrl-C again if torch, LLVM or the step has swallowed it or made it an error."""
    usual, raised = signal.getsignal(signal.SIGINT), list[BaseException]()
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handler(number: int, frame: FrameType | None) -> None:
        try:
            usual(number, frame)
        except BaseException as error:
            raised.append(error)
            if not any(_is_fragile(each) for each, _ in walk_stack(frame)):
                raise

    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if raised:
            raise raised[0]


def _is_fragile(frame: FrameType) -> bool:
    """An exception here could leave one of torch's modes on, or free an LLVM object twice."""
    is_llvm = str(frame.f_globals.get("__name__")).startswith("llvmlite")
    return is_llvm or frame.f_code.co_name in ("__enter__", "__exit__")
