"""Ordering statements, and fusing them into as few passes over memory as their uses allow."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from unpadded.backends.cpu.plan.statements import Statement
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.layout import common_shape
from unpadded.compiler.ir.maps import TRANSCENDENTAL

MOST_STATEMENTS = 400  # in a task or a function, since LLVM's time grows faster than their size
# More in one nest run out of registers, and wait for each other. But what passes between two nests
# has to be long enough to repay a loop, and short enough to stay in the first cache.
_MOST_TRANSCENDENTALS, _SIZES_TO_SPLIT = 2, range(32, 2**10 + 1)


@dataclass(eq=False)
class Nest:
    """Statements that share their loops, so that values pass between them in registers."""

    shape: tuple[int, ...]
    statements: list[Statement]


class Pass(NamedTuple):
    """Nests that run once for a row, or with a `ragged_axis`, all at one position after another."""

    ragged_axis: int
    nests: list[Nest]


# A matrix product over all the rows at hand, or passes that run for one row after another.
Task: TypeAlias = Statement | list[Pass]

# For each statement, those that it needs, and whether it needs each only element by element.
_Needs: TypeAlias = dict[Statement, list[tuple[Statement, bool]]]


def fuse(statements: Sequence[Statement]) -> list[Task]:
    """The tasks of one phase."""
    needs = _needs(statements)
    needed_by: _Needs = {statement: [] for statement in statements}
    for statement in statements:
        for other, is_elementwise in needs[statement]:
            needed_by[other].append((statement, is_elementwise))

    # Products have the odd levels, and the rest the even ones.
    levels: dict[Statement, int] = {}
    for statement in statements:
        earliest = max((levels[s] + s.is_product for s, _ in needs[statement]), default=0)
        levels[statement] = earliest + (earliest % 2 != statement.is_product)
    for statement in reversed(statements):  # as late as possible, so that less is kept waiting
        if needed_by[statement] and not statement.is_product:
            levels[statement] = min(levels[s] - s.is_product for s, _ in needed_by[statement])

    tasks: list[Task] = []
    for level, members in _grouped(statements, levels):
        if level % 2:
            tasks += members
            continue
        for first in range(0, len(members), MOST_STATEMENTS):
            nests = _nests(members[first : first + MOST_STATEMENTS], needs, needed_by)
            tasks.append(_passes(nests, needs))
    return tasks


def statements_in(task: Task) -> int:
    if isinstance(task, Statement):
        return 1
    return sum(len(nest.statements) for _, nests in task for nest in nests)


def _grouped(
    statements: Sequence[Statement], numbers: Mapping[Statement, int]
) -> list[tuple[int, list[Statement]]]:
    groups = defaultdict(list)
    for statement in statements:
        groups[numbers[statement]].append(statement)
    return sorted(groups.items())


def _needs(statements: Sequence[Statement]) -> _Needs:
    writers: dict[object, list[Statement]] = defaultdict(list)
    needs: _Needs = {}
    for statement in statements:
        uses = [
            (array, isinstance(array, Node) and layout.is_whole(array.size))
            for array, layout in statement.reads
        ]
        if statement.op in ("gather", "scatter"):  # the index, and the rows it picks, are in memory
            first = int(statement.op == "scatter")
            uses[first:] = [(array, False) for array, _ in uses[first:]]
        uses += [(node, False) for node in statement.waits_for]
        needs[statement] = [
            (writer, is_whole and writer.is_elementwise and writer.domain == statement.domain)
            for array, is_whole in (*uses, (statement.follows, True))
            for writer in writers[array]
        ]
        writers[statement.write.array].append(statement)
    return needs


def _nests(statements: list[Statement], needs: _Needs, needed_by: _Needs) -> list[Nest]:
    shapes: list[tuple[int, ...]] = []
    domains: list[int] = []
    places: dict[Statement, int] = {}
    slow = {s for s in statements if s.op in TRANSCENDENTAL and s.node.size in _SIZES_TO_SPLIT}

    def join(statement: Statement, candidates: range) -> bool:
        shape = statement.shape
        taken = Counter(map(places.get, slow if statement in slow else ()))
        for at in (at for at in candidates if taken[at] < _MOST_TRANSCENDENTALS):
            is_alike = (math.prod(shapes[at]), domains[at]) == (math.prod(shape), statement.domain)
            if is_alike and (shared := common_shape(shapes[at], shape)) is not None:
                shapes[at], places[statement] = shared, at
                return True
        return False

    for statement in statements:
        after = (places[s] + (not fuses) for s, fuses in needs[statement] if s in places)
        if not join(statement, range(max(after, default=0), len(shapes))):
            places[statement] = len(shapes)
            shapes.append(statement.shape)
            domains.append(statement.domain)
    for statement in reversed(statements):  # then towards its users
        before = [places[s] - (not fuses) for s, fuses in needed_by[statement] if s in places]
        if before:
            join(statement, range(min(before), places[statement], -1))

    nests = (nest for _, nest in _grouped(statements, places))
    return [Nest(common_shape(*(s.shape for s in nest)) or (), nest) for nest in nests]


def _passes(nests: list[Nest], needs: _Needs) -> list[Pass]:
    """A pass over a ragged axis ends where a nest needs what the pass is still pooling."""
    passes: list[Pass] = []
    pooling: set[Statement] = set()
    for nest in nests:
        axis = nest.statements[0].domain
        needed = (other for statement in nest.statements for other, _ in needs[statement])
        if not passes or passes[-1].ragged_axis != axis or not pooling.isdisjoint(needed):
            passes.append(Pass(axis, []))
            pooling.clear()
        passes[-1].nests.append(nest)
        pooling.update(statement for statement in nest.statements if statement.node.kind == "pool")
    return passes
