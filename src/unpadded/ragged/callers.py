"""Telling which library is calling, for those that offer no protocol to answer through.

Lightning, accelerate and torchinfo take an object for whatever it resembles. To them a `Ragged` is
a list of unrelated tensors, and a sampler has yet to be shared among ranks.
"""

from collections.abc import Iterator
from types import FrameType
from typing import Any

LIGHTNING = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")


def package_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def is_lightning(frame: FrameType | None, function: str = "") -> bool:
    """Whether `frame` is Lightning's, in a function whose name contains `function`."""
    return frame is not None and package_of(frame) in LIGHTNING and function in frame.f_code.co_name


def objects_of(package: str, frame: FrameType | None) -> Iterator[Any]:
    """The objects of `package` whose methods have led to `frame`, innermost first."""
    while frame:
        if package_of(frame) == package:
            yield frame.f_locals.get("self")
        frame = frame.f_back
