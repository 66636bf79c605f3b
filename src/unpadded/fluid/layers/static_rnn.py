"""`StaticRNN`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from unpadded.fluid.framework import Block
from unpadded.fluid.layers.block import Recurrence
from unpadded.fluid.layers.inputs import fill_constant_batch_size_like
from unpadded.fluid.layers.step import Signature, run_static
from unpadded.fluid.variable import Spec, Variable, check_variable


class StaticRNN(Recurrence):
    """A recurrence over dense `[steps, batch, ...]` tensors, which runs as one `scan`."""

    def __init__(self, name: str | None = None, *, backend: str = "auto") -> None:
        super().__init__("static_rnn", name, backend)

    def step(self) -> AbstractContextManager[None]:
        """Inside this `with`, layers make up one step."""
        return self._recording()

    def step_input(self, x: Variable) -> Variable:
        block, x = self._inside("step_input"), self._outer(x, "A step input")
        steps = {x.shape[0], *(other.shape[0] for other in self._tokens.values())} - {-1}
        if len(x.shape) < 2 or len(steps) > 1:
            raise ValueError(f"Step inputs must be [steps, batch, ...] with equal steps, not {x}.")
        token = self._argument(block, Spec(x.shape[1:], x.dtype))
        self._tokens[token.name] = x
        return token

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        batch_ref: Variable | None = None,
        init_value: float = 0.0,
        init_batch_dim_idx: int = 0,
        ref_batch_dim_idx: int = 1,
    ) -> Variable:
        """A state that starts as `init`, or as `shape` with the batch size of `batch_ref`.

        For a step input, `ref_batch_dim_idx` counts the axes of the whole input, steps included.
        """
        block = self._inside("memory")
        if init is None:
            if shape is None or batch_ref is None:
                raise ValueError("memory needs an init, or both a shape and a batch_ref.")
            whole = self._tokens.get(check_variable(batch_ref, "batch_ref").name, batch_ref)
            init = fill_constant_batch_size_like(
                whole, shape, whole.dtype, init_value, ref_batch_dim_idx, init_batch_dim_idx
            )
        init = self._outer(init, "init")
        memory = self._argument(block, Spec(init.shape, init.dtype))
        self._memories[memory.name] = init
        return memory

    def update_memory(self, mem: Variable, var: Variable) -> None:
        super().update_memory(mem, var)

    def step_output(self, o: Variable) -> None:
        self.output(o)

    def _close(self, block: Block) -> list[Variable]:
        first = next(iter(self._tokens.values()))
        specs = [Spec((first.shape[0], *output.shape), output.dtype) for output in self._outputs]
        return self._emit(block, run_static, specs, **batching(block, self._signature(block)))


def batching(block: Block, signature: Signature) -> dict[str, Any]:
    """Tells `run_static` which of the block's values have a row for each sequence."""
    batch = block.var(signature.tokens[0]).shape[:1]

    def has_batch_axis(name: str) -> bool:
        variable = block.var(name)
        return variable.shape[:1] in (batch, (-1,)) and not variable.persistable

    return {
        "has_batch_axis": all(map(has_batch_axis, signature.arguments + signature.outputs)),
        "batched": tuple(filter(has_batch_axis, signature.captured)),
    }
