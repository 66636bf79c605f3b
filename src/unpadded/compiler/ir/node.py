"""The one node type of the intermediate representation.

A node is a flat array for one row. It has a size and no shape, so a reshape is no operation, and
no batch axis, so no batch size is ever compiled in. Equal nodes are the same object.

| kind       | args          | attr          | value                                           |
|------------|---------------|---------------|-------------------------------------------------|
| `input`    |               | `name`        | given by the caller                             |
| `constant` |               | `number`      | that number everywhere                          |
| `literal`  |               | `data`        | those bytes                                     |
| `map`      | one to three  | `op`          | a key of `MAPS`, element by element             |
| `view`     | source        | `layout`      | a strided window                                |
| `concat`   | parts         | `outer`       | `[outer, width]` parts, side by side            |
| `reduce`   | source        | `reduction`   | `[outer, n, inner]` reduced over `n`            |
| `contract` | left, right   | `contraction` | `[groups, m, k] @ [groups, k, n]`               |
| `gather`   | source, index | `inner`       | the rows `index` of `[n, inner]`                |
| `scatter`  | values, index | `scatter`     | `values` reduced into the rows `index`          |
| `pool`     | source        | `op`          | reduced along a ragged axis                     |
| `opaque`   | any           | `function`    | any torch op, on values outside the loop        |
| `shift`    | base, parts   | `shift`       | a `concat` in place, which only a plan makes    |

A `contract` may be *widening*: its operands are bfloat16 or bytes, and its sums float32 or int32.

The one symbolic axis is a *ragged axis*: the steps of a ragged `static`, whose number differs from
sequence to sequence. A node whose `ragged_axis` is not 0 has a value for each position along it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

import torch

from unpadded.compiler.ir.layout import Layout

Kind: TypeAlias = Literal[
    "input",
    "constant",
    "literal",
    "map",
    "view",
    "concat",
    "reduce",
    "contract",
    "gather",
    "scatter",
    "pool",
    "opaque",
    "shift",
]


class Rate(IntEnum):
    """How often a value changes. Any node but a total is as fast as its fastest argument."""

    CONSTANT = 0
    WEIGHT = 1
    SEQUENCE = 2
    TOKEN = 3
    STEP = 4  # for each token too, but only once the token before it is done


class Contraction(NamedTuple):
    groups: int
    m: int
    k: int
    n: int


class Reduction(NamedTuple):
    op: str
    outer: int
    n: int
    inner: int


class Scatter(NamedTuple):
    op: str
    inner: int


class Shift(NamedTuple):
    """Element `i` is element `i + by` of the base, unless it is in the window of a part."""

    by: int
    windows: tuple[Layout, ...]


@dataclass(frozen=True, eq=False)
class Opaque:
    """A torch function that is linear in its first `linear_arguments`."""

    name: str
    compute: Callable[..., torch.Tensor]
    linear_arguments: int = 0


Attr: TypeAlias = str | float | bytes | Layout | Contraction | Reduction | Scatter | Shift | Opaque
A = TypeVar("A")


class _AttrOf(Generic[A]):
    """A node's `attr` with its type, for the kinds that have this one."""

    def __init__(self, *kinds: Kind) -> None:
        self._kinds = kinds

    def __get__(self, node: Node, owner: type) -> A:
        assert node.kind in self._kinds, node
        return cast(A, node.attr)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    kind: Kind
    args: tuple[Node, ...]
    attr: Attr
    size: int
    dtype: torch.dtype
    rate: Rate
    ragged_axis: int

    name = _AttrOf[str]("input")
    number = _AttrOf[float]("constant")
    data = _AttrOf[bytes]("literal")
    op = _AttrOf[str]("map", "pool")
    layout = _AttrOf[Layout]("view")
    outer = _AttrOf[int]("concat")
    inner = _AttrOf[int]("gather")
    reduction = _AttrOf[Reduction]("reduce")
    contraction = _AttrOf[Contraction]("contract")
    scatter = _AttrOf[Scatter]("scatter")
    shift = _AttrOf[Shift]("shift")
    function = _AttrOf[Opaque]("opaque")

    @property
    def varies(self) -> bool:
        """Whether the value differs from one token of a sequence to the next."""
        return self.rate >= Rate.TOKEN

    @property
    def is_total(self) -> bool:
        """Whether this is its operation summed over all tokens, or over those of each sequence."""
        return any(arg.rate > self.rate for arg in self.args)

    @property
    def domain(self) -> int:
        """The ragged axis whose positions it takes to compute this, or 0."""
        return self.ragged_axis or max((arg.ragged_axis for arg in self.args), default=0)

    @property
    def is_spread(self) -> bool:
        """Whether this is one value, repeated for each position of a ragged axis."""
        return bool(self.ragged_axis) and self.is_map("copy") and not self.args[0].ragged_axis

    @property
    def is_widening(self) -> bool:
        return self.kind == "contract" and self.dtype is not self.args[1].dtype

    @property
    def is_zero(self) -> bool:
        return self.kind == "constant" and self.number == 0

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def base(self) -> Node:
        """The node under any views."""
        return self.args[0].base if self.kind == "view" else self

    @property
    def window(self) -> tuple[Node, Layout]:
        """Any node as a window on a source: itself, unless it is a view."""
        return (
            (self.args[0], self.layout) if self.kind == "view" else (self, Layout.of([self.size]))
        )

    def is_map(self, *ops: str) -> bool:
        return self.kind == "map" and self.op in ops

    def __repr__(self) -> str:
        return f"<{self.kind} {self.attr!r:.40}: {self.dtype}[{self.size}] per {self.rate.name}>"


_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def intern(
    kind: Kind,
    args: tuple[Node, ...],
    attr: Attr,
    size: int,
    dtype: torch.dtype,
    rate: Rate | None = None,
    ragged_axis: int | None = None,
) -> Node:
    """The node with these fields. The functions of `build` verify and simplify them first."""
    if size == 0 and kind != "input":
        kind, args, attr, rate, ragged_axis = "constant", (), 0, None, None
    if rate is None:
        rate = max((arg.rate for arg in args), default=Rate.CONSTANT)
    if ragged_axis is None:
        ragged_axis = max((arg.ragged_axis for arg in args), default=0)
    # As numbers, 0.0 would equal -0.0, and no NaN would equal another.
    key = (kind, args, repr(attr) if kind == "constant" else attr, size, dtype, rate, ragged_axis)
    return _nodes.setdefault(key, Node(kind, args, attr, size, dtype, rate, ragged_axis))


def ancestors(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """`roots` and all that they depend on, arguments first, short of the nodes that are `known`."""
    order, seen = [], set(known)
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each of `nodes`, given arguments first, those among them that take it as an argument."""
    found: dict[Node, list[Node]] = {}
    for node in nodes:
        found[node] = []
        for arg in node.args:
            if arg in found:
                found[arg].append(node)
    return found
