"""Maps and folds on Triton tensors, wherever in a kernel their operands came from."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unpadded.backends.triton.elementwise import cast, full, nearest, spelling
from unpadded.backends.triton.source import Source
from unpadded.backends.triton.tiles import all_of
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.evaluate import division_error, index_error
from unpadded.compiler.ir.maps import identity
from unpadded.compiler.refusal import Refusal


class Arithmetic:
    """`dims` is the shape of the operands, as text. A lane counts where all of `live` hold.

    `checks` collects the nodes that can fail, each with its word of the kernel's `faults`.
    """

    def __init__(self, source: Source, checks: list[Node]) -> None:
        self._source, self._let, self._checks = source, source.let, checks

    def map(self, node: Node, args: Sequence[str], dims: str, live: Sequence[str]) -> str:
        if node.op == "cast":
            return self._let(nearest(cast(args[0], node), node.dtype))
        if node.op == "check_index":
            index, bound = args
            return self._checked(node, index, f"({index} < 0) | ({index} >= {bound})", dims, live)
        if can_fail(node):
            args = [args[0], self._checked(node, args[1], f"{args[1]} == 0", dims, live)]
        result = self.apply(node.op, node.args[-1].dtype, *args)
        return self._let(nearest(result, node.dtype))

    def apply(self, op: str, dtype: torch.dtype, *args: str) -> str:
        expression = spelling(op, dtype, *args)
        if expression is None:
            raise Refusal(f"computes {op} in {dtype}, which the Triton kernel cannot express")
        return self._let(expression)

    def fold(self, op: str, dtype: torch.dtype, terms: str, dims: str, axis: int) -> str:
        """Reduces one axis, all of whose lanes count."""
        nothing, where = full(dims, identity(op, dtype), dtype), self._source.where
        if dtype is torch.bool:
            op = "amax" if op in ("sum", "amax") else "amin"
        if not (dtype.is_floating_point and op in ("amax", "amin")):
            return self._let(f"tl.reduce({terms}, {axis}, fold_{op})")
        # Triton's extremes skip NaNs, and torch's return them.
        is_nan = [self._let(f"{terms} != {terms}")]
        nans = self._let(f"tl.reduce({where(is_nan, terms, '0')}, {axis}, fold_sum)")
        extreme = self._let(f"tl.reduce({where(is_nan, nothing, terms)}, {axis}, fold_{op})")
        return where([f"{nans} != {nans}"], nans, extreme)

    def _checked(self, node: Node, value: str, is_bad: str, dims: str, live: Sequence[str]) -> str:
        """`value` made harmless. A bad one is reported by how far it is from the harmless one."""
        if node not in self._checks:
            self._checks.append(node)
        harmless, is_bad = int(node.op != "check_index"), self._let(is_bad)
        word = f"faults + {full(dims, self._checks.index(node), torch.int32)}"
        mask = all_of([is_bad, *live])
        self._source.line(f"tl.store({word}, {value}.to(tl.int64) - {harmless}, {mask})")
        return self._source.where([is_bad], str(harmless), value)


def can_fail(node: Node) -> bool:
    if node.is_map("div", "fmod") and not node.dtype.is_floating_point:
        return node.args[1].kind != "constant" or node.args[1].is_zero
    return node.is_map("check_index")


def raise_first_fault(checks: Sequence[Node], faults: torch.Tensor) -> None:
    """This waits for the device, unless there is nothing to check."""
    for node, fault in zip(checks, faults.tolist() if checks else (), strict=True):
        if fault and node.is_map("check_index"):
            raise index_error(fault, int(node.args[1].number))
        if fault:
            raise division_error()


def inexpressible(node: Node) -> Refusal:
    what = node.function.name if node.kind == "opaque" else node.kind
    return Refusal(f"has {what} in its loop, which the Triton kernel cannot express")
