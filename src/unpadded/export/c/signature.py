"""The parameters and the results of the C functions."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import NamedTuple

from unpadded.compiler.record import Derived
from unpadded.export.program import FrozenProgram, LeafType

_KEYWORDS = """
    alignas alignof auto bool break case char const constexpr continue default do double else enum
    extern false float for goto if inline int long nullptr register restrict return short signed
    sizeof static static_assert struct switch thread_local true typedef typeof union unsigned void
    volatile while
"""


class Code(IntEnum):
    OK = 0
    BAD_OFFSETS = 1
    BAD_INDEX = 2
    DIVIDED_BY_ZERO = 3
    FAILED_CHECK = 4


class Array(NamedTuple):
    """A pointer to one leaf. That of a ragged static is followed by one to its offsets."""

    root: str  # "x", "static", "state" or "y"
    name: str  # in C
    leaf: str  # as the user would spell it
    type: LeafType
    ragged_axis: int = 0
    is_complex: bool = False


class Signature:
    def __init__(self, program: FrozenProgram, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}.")
        if not (name.isascii() and name.isidentifier()) or name in _KEYWORDS.split():
            raise ValueError(
                f"name is {name!r}, but must be a C identifier: ASCII letters, digits and "
                "underscores, with no digit first, and no keyword."
            )
        interface, self.name = program.interface, name
        (x_tree, state_tree, static_tree), types = interface.trees, interface.arguments
        self.has_seed = Derived("seeds") in program.derived
        self.is_ragged = any(program.ragged_axes)
        self.arrays: list[Array] = []
        for root, tree, leaves in (
            ("x", x_tree, types.xs),
            ("static", static_tree, types.statics),
            ("state", state_tree, types.states),
            ("y", interface.y_tree, interface.ys),
        ):
            for at, (leaf, leaf_type) in enumerate(zip(tree.names(root), leaves, strict=True)):
                axis = program.ragged_axes[at] if root == "static" else 0
                own = _parameter(root, at, leaf, len(leaves))
                self.arrays.append(
                    Array(root, own, leaf, leaf_type.carrier, axis, leaf_type.dtype.is_complex)
                )


def _parameter(root: str, at: int, leaf: str, leaves: int) -> str:
    """The position makes it unique, and a key that is a plain word makes it readable."""
    if leaves == 1:
        return "static_input" if root == "static" else root
    word = re.search(r'\W([a-z][a-z0-9]{0,20})(?:"\])?$', leaf, re.ASCII)
    return f"{root}{at}_{word[1]}" if word and word[1] != "offsets" else f"{root}{at}"
