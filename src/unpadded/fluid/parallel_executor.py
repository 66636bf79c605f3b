"""The executor that came before `CompiledProgram`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unpadded.fluid.compiler import BuildStrategy, ExecutionStrategy, plain_program
from unpadded.fluid.errors import refuse
from unpadded.fluid.executor import Executor, Feed
from unpadded.fluid.framework import Program
from unpadded.fluid.places import CPUPlace, CUDAPlace
from unpadded.fluid.scope import Scope, global_scope
from unpadded.fluid.variable import Variable


class ParallelExecutor:
    """An `Executor` that is bound to one program. It uses one device."""

    device_count = 1

    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: Program | None = None,
        share_vars_from: ParallelExecutor | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        refuse("ParallelExecutor", num_trainers=num_trainers != 1)
        self._executor = Executor(CUDAPlace(0) if use_cuda else CPUPlace())
        self._program = plain_program(main_program)
        self._scope: Scope = share_vars_from._scope if share_vars_from else scope or global_scope()

    def run(
        self,
        fetch_list: Sequence[Variable | str],
        feed: Feed | None = None,
        feed_dict: Feed | None = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        return self._executor.run(
            self._program,
            feed or feed_dict,
            fetch_list,
            scope=self._scope,
            return_numpy=return_numpy,
        )

    def drop_local_exe_scopes(self) -> None:
        """A run leaves nothing behind to drop."""
