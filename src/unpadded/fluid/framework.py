"""Programs, and the default ones to which layers add."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.operators import Operator, for_inference
from unpadded.fluid.variable import Parameter, Variable

_Variable = TypeVar("_Variable", bound=Variable)


class Block:
    """A list of operators and their variables: a whole program's, a step's or a loop's."""

    def __init__(
        self, program: Program, parent: Block | None = None, is_step: bool = False
    ) -> None:
        self.program, self.parent = program, parent
        self.is_step: bool = is_step or bool(parent and parent.is_step)  # or within a step
        self.vars: dict[str, Variable] = {}
        self.ops: list[Operator] = []

    @property
    def idx(self) -> int:
        return self.program.blocks.index(self)

    @property
    def parent_idx(self) -> int:
        return self.parent.idx if self.parent else -1

    def add(self, variable: _Variable) -> _Variable:
        self.vars[variable.name] = variable
        self.note_change()
        return variable

    def append(self, operator: Operator) -> None:
        self.ops.append(operator)
        self.note_change()

    def note_change(self) -> None:
        self.program.plans.clear()

    def has_var(self, name: str) -> bool:
        return name in self.vars

    def var(self, name: str) -> Variable:
        """The variable of that name, in this block or one around it."""
        if name in self.vars:
            return self.vars[name]
        if self.parent:
            return self.parent.var(name)
        if any(name in block.vars for block in self.program.blocks):
            raise ValueError(
                f"{name} belongs to a recurrent block or a loop, and has no value outside it. "
                "Pass it to rnn.output and use the result of rnn(), or in a While, assign it to "
                "an outer variable."
            )
        raise ValueError(f"This program has no variable named {name}. Is it from another program?")

    def all_parameters(self) -> list[Parameter]:
        return [variable for variable in self.vars.values() if isinstance(variable, Parameter)]

    iter_parameters = all_parameters

    def outer_reads(self, *results: str) -> tuple[str, ...]:
        """What the operators, and the block's `results`, take from the blocks around it."""
        return self._outer([*(name for op in self.ops for name in op.inputs), *results])

    def outer_writes(self) -> tuple[str, ...]:
        return self._outer([name for op in self.ops for name in op.outputs])

    def _outer(self, names: list[str | None]) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(names) if name and name not in self.vars)


class Program:
    """Operators in the order that they were built, for an `Executor` to run.

    With a `random_seed` other than 0, its initializers and dropout draw the same numbers each time
    that the script runs.
    """

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}  # the executor's, until the program changes
        self.blocks = [Block(self)]
        self.open_block = self.blocks[0]
        self.random_seed = 0
        self.readers: list[Any] = []  # the loaders that feed its runs by themselves

    def global_block(self) -> Block:
        return self.blocks[0]

    def current_block(self) -> Block:
        return self.open_block

    @property
    def current_block_idx(self) -> int:
        """Programs set it, to build a layer ahead of the loop that they are in."""
        return self.open_block.idx

    @current_block_idx.setter
    def current_block_idx(self, index: int) -> None:
        self.open_block = self.blocks[index]

    def _lr_schedule_guard(self, is_with_opt: bool = False) -> AbstractContextManager[None]:
        """Programs compute their own rates under this. A run that needs no rate skips them."""
        return nullcontext()

    def block(self, index: int) -> Block:
        return self.blocks[index]

    def new_block(self, is_step: bool = False) -> Block:
        """A block inside the current one."""
        self.blocks.append(Block(self, self.open_block, is_step))
        return self.blocks[-1]

    def all_parameters(self) -> list[Parameter]:
        return self.global_block().all_parameters()

    def list_vars(self) -> Iterator[Variable]:
        return (variable for block in self.blocks for variable in block.vars.values())

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Makes layers add to `block`."""
        before, self.open_block = self.open_block, block
        try:
            yield
        finally:
            self.open_block = before

    def clone(self, for_test: bool = False) -> Program:
        """A copy that names the same parameters.

        With `for_test` it has no gradients and no optimizer, and its dropout is off.
        """
        clone = Program()
        clone.random_seed, clone.readers = self.random_seed, list(self.readers)
        twins = {self.global_block(): clone.global_block()}
        for block in self.blocks:
            if block.parent:
                twins[block] = Block(clone, twins[block.parent], block.is_step)
                clone.blocks.append(twins[block])
            twins[block].ops = list(for_inference(block.ops) if for_test else block.ops)
            for variable in block.vars.values():
                if not (for_test and variable.role != "forward"):
                    twins[block].add(copy.copy(variable)).block = twins[block]
        return clone

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        return str(self)

    def __str__(self) -> str:
        return "\n".join(_listing(self.global_block().ops, ""))


def _listing(operators: list[Operator], indent: str) -> Iterator[str]:
    for op in operators:
        yield f"{indent}{', '.join(op.outputs)} = {op.type}({', '.join(filter(None, op.inputs))})"
        yield from _listing(list(op.body or ()), indent + "    ")


_defaults = [(Program(), Program())]


def default_main_program() -> Program:
    return _defaults[-1][0]


def default_startup_program() -> Program:
    """The program that gives the parameters their first values."""
    return _defaults[-1][1]


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Makes these the default programs inside a `with`."""
    programs = (main_program, startup_program or default_startup_program())
    for program in programs:
        if not isinstance(program, Program):
            raise TypeError(f"program_guard takes Programs, not {type(program).__name__}.")
    _defaults.append(programs)
    try:
        yield
    finally:
        _defaults.pop()


@contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """In Paddle it labels operators for a drawing of the program. It changes no name."""
    yield


def in_dygraph_mode() -> bool:
    return False


__getattr__ = unsupported_names(__name__)
