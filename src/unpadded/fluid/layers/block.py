"""What `DynamicRNN` and `StaticRNN` share: collecting the layers of one step into a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unpadded.fluid.building import Layer
from unpadded.fluid.errors import user_line
from unpadded.fluid.framework import Block, default_main_program
from unpadded.fluid.layers.step import Signature, named_step
from unpadded.fluid.operators import Kernel
from unpadded.fluid.variable import Spec, Variable, check_variable


class Recurrence(ABC):
    def __init__(self, type: str, name: str | None, backend: str) -> None:
        self._layer, self._backend = Layer(type, name), backend
        self._block: Block | None = None
        self._is_open = False
        # Each maps the name of a variable in the block to the one outside that it comes from.
        self._tokens: dict[str, Variable] = {}
        self._memories: dict[str, Variable | None] = {}
        self._statics: dict[str, Variable] = {}
        self._updates: dict[str, str] = {}
        self._outputs: list[Variable] = []
        self._results: list[Variable] | None = None

    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        """Sets what a memory holds at the next step. A memory that is never updated stays."""
        block = self._inside("update_memory")
        old, new = check_variable(ex_mem, "ex_mem"), check_variable(new_mem, "new_mem")
        if old.name not in self._memories:
            raise ValueError(f"ex_mem must come from this RNN's memory(), but is {old}.")
        if old.dtype != new.dtype or not old.spec.admits((-1, *new.shape[1:])):
            raise ValueError(
                f"The memory is {old.spec}, but new_mem is {new.spec}. They must have the same "
                f"shape and dtype.\nIn update_memory, at {user_line()}"
            )
        self._updates[old.name] = block.var(new.name).name

    def output(self, *outputs: Variable) -> None:
        """Collects the value of each of these at every step."""
        block = self._inside("output")
        self._outputs += [block.var(check_variable(given, "An output").name) for given in outputs]

    def __call__(self) -> Any:
        """The collected outputs: one as it is, and any other number as a list."""
        if self._results is None:
            raise ValueError(f"A {type(self).__name__} can be called only after its block.")
        return self._results[0] if len(self._results) == 1 else list(self._results)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        if self._block is not None:
            raise ValueError(f"A {type(self).__name__} has one block. Make another for a second.")
        program = default_main_program()
        self._layer.block = program.current_block()
        self._block, self._is_open = program.new_block(is_step=True), True
        try:
            with program.inside(self._block):
                yield
        finally:
            self._is_open = False
        if not self._tokens:
            raise ValueError(f"The block of a {type(self).__name__} needs a step_input.")
        if written := self._block.outer_writes():
            raise NotImplementedError(
                f"The block of a {type(self).__name__} overwrites {written[0]}, which is from "
                "outside it. Carry the value in a memory."
            )
        self._results = self._close(self._block)

    @abstractmethod
    def _close(self, block: Block) -> list[Variable]: ...

    def _inside(self, method: str) -> Block:
        if self._block is None or not self._is_open:
            raise ValueError(f"{method} can be called only inside this RNN's block.")
        return self._block

    def _outer(self, given: object, what: str) -> Variable:
        variable = check_variable(given, what)
        if self._block and variable.block is self._block:
            return self._hoisted(self._block, variable, what)
        return self._layer.variable(variable)

    def _hoisted(self, block: Block, variable: Variable, what: str) -> Variable:
        """Moves the layers that compute `variable` ahead of the block, if no step changes them."""
        outside = self._layer.block
        needed, moved = {variable.name}, []
        for at, operator in reversed(list(enumerate(block.ops))):
            if not needed.isdisjoint(operator.outputs):
                needed.update(filter(None, operator.inputs))
                moved.append(at)
        if not needed.isdisjoint([*self._tokens, *self._memories, *self._statics]):
            raise ValueError(f"{what} must be known before the first step, but {variable} is not.")
        for operator in reversed([block.ops.pop(at) for at in moved]):
            outside.append(operator)
            for name in operator.outputs:
                outside.add(block.vars.pop(name)).block = outside
        return variable

    def _argument(self, block: Block, spec: Spec) -> Variable:
        return self._layer.new_variable(spec, block=block)

    def _signature(self, block: Block) -> Signature:
        updates = tuple(self._updates.get(name, name) for name in self._memories)
        outputs = tuple(output.name for output in self._outputs)
        captured = block.outer_reads(*updates, *outputs)
        arguments = (tuple(self._tokens), tuple(self._memories), tuple(self._statics))
        return Signature(*arguments, captured, updates, outputs)

    def _emit(
        self, block: Block, kernel: Kernel, specs: Sequence[Spec], **attrs: Any
    ) -> list[Variable]:
        layer, signature = self._layer, self._signature(block)
        inputs = [*self._tokens.values(), *self._memories.values(), *self._statics.values()]
        inputs += map(block.var, signature.captured)
        title = f"the {type(self).__name__} of {layer.origin.splitlines()[0]}"
        attrs["step_type"] = named_step(title)
        attrs.update(signature=signature, label=layer.name, backend=self._backend)
        return layer.emit(kernel, inputs, attrs, lod="read", specs=specs, body=tuple(block.ops))
