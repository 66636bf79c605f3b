"""A tree of leaf types as JSON. No class of the user's is named, so none is ever imported."""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

from unpadded._tree import MAX_DEPTH, Tree
from unpadded.export.fields import integer, items, leaf_dtype_named, name_of, require, typed
from unpadded.export.program import LeafType

MAX_PARTS = 1024  # the leaves and containers of all of a step's trees
MAX_AXES = 32
_KEYS = (str, int, float, bool, type(None))


def encode_tree(tree: Tree, leaves: Iterator[LeafType]) -> Any:
    container: Any = tree.container
    if container is None:
        dtype, features = next(leaves)
        return ["tensor", name_of(dtype), list(features)]
    if container is type(None):
        return ["none"]
    children = [encode_tree(child, leaves) for child in tree.children]
    if issubclass(container, dict):
        for key in tree.keys:
            require(isinstance(key, _KEYS), f"the key {key!r} is neither a string nor a number")
        return ["dict", children, list(tree.keys)]
    if tree.is_dataclass:
        return ["dataclass", children, list(tree.keys), container.__name__]
    if hasattr(container, "_fields"):
        return ["namedtuple", children, list(container._fields), container.__name__]
    return ["list" if issubclass(container, list) else "tuple", children]


class TreeDecoder:
    """`flatten` would take a `LeafType` apart, so a leaf's place holds its index in `leaves`."""

    def __init__(self) -> None:
        self.leaves: list[LeafType] = []
        self._parts = 0

    def __call__(self, encoded: Any, depth: int = 0) -> Any:
        self._parts += 1
        require(self._parts <= MAX_PARTS, f"its trees have over {MAX_PARTS} parts")
        require(depth <= MAX_DEPTH, f"its trees are over {MAX_DEPTH} deep")
        kind, *fields = items(encoded, 4)
        if kind == "none":
            return None
        if kind == "tensor":
            return self._leaf(*fields)
        children = [self(child, depth + 1) for child in items(fields[0], MAX_PARTS)]
        if kind == "dict":
            built = dict(zip(items(fields[1], MAX_PARTS), children, strict=True))
            require(len(built) == len(children), "a dict has a key twice")
            return built
        if kind == "namedtuple":
            names, name = items(fields[1], len(children)), typed(fields[2], str)
            return namedtuple(name, names, rename=True)(*children)
        if kind == "dataclass":
            names = [typed(name, str) for name in items(fields[1], len(children))]
            is_plain = all(name.isidentifier() and name[:2] != "__" for name in names)
            require(is_plain, "a dataclass has a field with a malformed name")
            return dataclasses.make_dataclass(typed(fields[2], str), names)(*children)
        require(kind in ("list", "tuple"), f"it names an unknown container, {kind!r:.40}")
        return children if kind == "list" else tuple(children)

    def _leaf(self, dtype: Any, features: Any) -> int:
        extents = enumerate(items(features, MAX_AXES))
        shape = tuple(
            None if (at, extent) == (0, None) else integer(extent) for at, extent in extents
        )
        self.leaves.append(LeafType(leaf_dtype_named(dtype), shape))
        integer(self.leaves[-1].carrier.size)
        return len(self.leaves) - 1
