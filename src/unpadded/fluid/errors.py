"""Errors that point at the user's program."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn


class EnforceNotMet(ValueError):
    """A layer was given shapes, dtypes or LoDs that it cannot take.

    The message names the layer and the line that built it.
    """


class EOFException(Exception):
    """A run found that a started loader has no more batches."""


def user_line() -> str:
    """The innermost running line outside this package: `model.py:12`, then its source."""
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_INTERNAL):
        frame = frame.f_back
    path, number = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(path, number).strip()
    return f"{Path(path).name}:{number}" + (f"\n    {source}" if source else "")


_INTERNAL = ("unpadded.fluid.", "contextlib.")


def refuse(owner: str, **is_given: object) -> None:
    """Raises for the first of Paddle's arguments that was given and has no meaning here."""
    for argument, given in is_given.items():
        if given:
            raise NotImplementedError(
                f"unpadded.fluid does not support the argument {argument} of {owner}. Leave it out."
            )


OUT_OF_SCOPE = (
    "Dygraph and Paddle 2 are out of scope: unpadded.fluid runs the static programs of Paddle 1.x."
)
_DYGRAPH = {"dygraph", "Layer", "enable_dygraph", "save_dygraph", "load_dygraph", "no_grad"}


def unsupported_names(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def missing(name: str) -> NoReturn:
        if name in _DYGRAPH:
            raise AttributeError(f"{module}.{name} is not supported. {OUT_OF_SCOPE}")
        raise AttributeError(
            f"{module}.{name} is not supported. docs/fluid.md lists the names that are; "
            "fluid.to_module turns a program into a torch module, to which anything can be added."
        )

    return missing
