"""Paddle's ways to spread a program over devices. Here it runs on one, on the whole batch."""

from __future__ import annotations

from types import SimpleNamespace

from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.framework import Program, default_main_program


class BuildStrategy(SimpleNamespace):
    """Its settings tune Paddle's graph passes, and change no result."""

    ReduceStrategy = SimpleNamespace(AllReduce=0, Reduce=1)


class ExecutionStrategy(SimpleNamespace):
    """Its settings tune Paddle's threads, and change no result."""


class CompiledProgram:
    def __init__(
        self, program_or_graph: Program, build_strategy: BuildStrategy | None = None
    ) -> None:
        self.program = plain_program(program_or_graph)

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: CompiledProgram | None = None,
        places: object = None,
    ) -> CompiledProgram:
        return self


def memory_optimize(input_program: Program, *options: object, **named: object) -> None:
    """Does nothing, as in Paddle 1.8."""


release_memory = memory_optimize


def plain_program(given: Program | CompiledProgram | None) -> Program:
    if not isinstance(given, Program | CompiledProgram | None):
        raise TypeError(f"This takes a Program, not {type(given).__name__}.")
    return given.program if isinstance(given, CompiledProgram) else given or default_main_program()


__getattr__ = unsupported_names(__name__)
