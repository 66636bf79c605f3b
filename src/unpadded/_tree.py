"""Trees of tuples, lists, dicts, namedtuples and dataclasses.

torch's pytrees would take a `Ragged` apart, tell dicts apart by the order of their keys, and cost
more than the rest of a small scan.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from torch import Tensor

MAX_DEPTH = 64


class Tree(NamedTuple):
    """The structure around some leaves. `None` is an empty tree, not a leaf."""

    container: type | None
    keys: tuple[Hashable, ...] = ()
    children: tuple[Tree, ...] = ()

    @property
    def is_dataclass(self) -> bool:
        return self.container is not None and not issubclass(self.container, _CONTAINERS)

    def build(self, leaves: Sequence[Any]) -> Any:
        """This structure around other leaves."""
        if self is _LEAF:
            return leaves[0]
        return tuple(leaves) if self is _TUPLES.get(len(leaves)) else self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        container: Any = self.container
        if container is None:
            return next(leaves)
        if self is _NONE:
            return None
        items = [next(leaves) if c is _LEAF else c._build(leaves) for c in self.children]
        if container is tuple:
            return tuple(items)
        if issubclass(container, dict):
            return (dict if container is defaultdict else container)(
                zip(self.keys, items, strict=True)
            )
        if not issubclass(container, (tuple, list)):
            # Not through `__init__`, which may change what it is given, or not take it.
            record = object.__new__(container)
            for key, item in zip(self.keys, items, strict=True):
                object.__setattr__(record, str(key), item)
            return record
        return container(*items) if hasattr(container, "_fields") else container(items)

    def leaves_of(self, value: Any, name: str) -> list[Any]:
        """The leaves of `value` in this tree's order. Keys and fields match by name."""
        actual = flatten(value)[1]
        if self is _LEAF and actual is _LEAF:
            return [value]
        if self._outline() != actual._outline():
            raise ValueError(f"{name} should be {self._describe()}, but is {actual._describe()}.")
        items: Any = _fields(value) if actual.is_dataclass else value
        return [
            leaf
            for key, child in zip(self.keys, self.children, strict=True)
            for leaf in child.leaves_of(items[key], self._name(name, key))
        ]

    def reorder(self, other: Tree, leaves: Sequence[Any], name: str = "") -> Sequence[Any]:
        """The leaves of a tree that matches this one, in this one's order."""
        return leaves if self == other else self.leaves_of(other.build(leaves), name)

    def names(self, root: str) -> list[str]:
        """How a user would spell each leaf: `state["h"]`, `xs[1]`."""
        if self is _LEAF:
            return [root]
        pairs = zip(self.keys, self.children, strict=True)
        return [name for key, child in pairs for name in child.names(self._name(root, key))]

    def _name(self, root: str, key: Any) -> str:
        if self.is_dataclass:
            return f"{root}.{key}"
        if fields := getattr(self.container, "_fields", None):
            return f"{root}.{fields[key]}"
        return f'{root}["{key}"]' if isinstance(key, str) else f"{root}[{key!r}]"

    def _outline(self) -> Hashable:
        if self is _LEAF or self is _NONE:
            return self
        return self._is_dict() or self.is_dataclass, frozenset(self.keys)

    def _is_dict(self) -> bool:
        return self.container is not None and issubclass(self.container, dict)

    def _describe(self) -> str:
        if self.container is None:
            return "a single tensor"
        if self is _NONE:
            return "None"
        if self._is_dict():
            return f"a dict with keys {list(self.keys)}"
        if self.is_dataclass:
            return f"a {self.container.__name__} with fields {list(self.keys)}"
        return f"a {self.container.__name__} of {len(self.keys)}"


_LEAF = Tree(None)
_NONE = Tree(type(None))
# Nearly every state is a leaf or one of these, which are quicker to find than to build.
_TUPLES = {n: Tree(tuple, tuple(range(n)), (_LEAF,) * n) for n in range(1, 5)}
_CONTAINERS = (tuple, list, dict, type(None))


def flatten(value: Any) -> tuple[list[Any], Tree]:
    if isinstance(value, Tensor):
        return [value], _LEAF
    if value is None:
        return [], _NONE
    if type(value) is tuple and len(value) in _TUPLES:
        if all(map(isinstance, value, repeat(Tensor))):
            return list(value), _TUPLES[len(value)]
    elif hasattr(value, "__torch_function__"):
        return [value], _LEAF
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0)


def _flatten(value: Any, leaves: list[Any], depth: int) -> Tree:
    is_plain = isinstance(value, (tuple, list, dict))
    if is_plain or _is_record(value):
        if depth == MAX_DEPTH:
            raise ValueError(
                f"Tuples, lists and dicts may be nested {MAX_DEPTH} deep, but these go deeper, "
                "or one contains itself."
            )
        held = value if is_plain else _fields(value)
        keys, items = (held, held.values()) if isinstance(held, dict) else (None, held)
        children = tuple([_flatten(item, leaves, depth + 1) for item in items])
        return Tree(type(value), tuple(keys or range(len(held))), children)
    if value is None:
        return _NONE
    leaves.append(value)
    return _LEAF


def _is_record(value: Any) -> bool:
    """A dataclass that acts as a tensor, as a `Ragged` does, is a leaf."""
    return not hasattr(value, "__torch_function__") and hasattr(type(value), "__dataclass_fields__")


def _fields(record: Any) -> dict[str, Any]:
    """With what `__post_init__` has added, but not what a property has cached."""
    added = [name for name in getattr(record, "__dict__", ()) if not hasattr(type(record), name)]
    names = [field.name for field in dataclasses.fields(record)] + added
    return {name: getattr(record, name) for name in names}
