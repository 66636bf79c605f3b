"""Adding operators and persistable variables to the default programs."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from unpadded.fluid import unique_name
from unpadded.fluid.errors import user_line
from unpadded.fluid.framework import Block, default_main_program, default_startup_program
from unpadded.fluid.inference import infer
from unpadded.fluid.op_types import BY_KERNEL
from unpadded.fluid.operators import Kernel, LoDRule, Operator, Role
from unpadded.fluid.variable import Spec, Variable, check_variable


class Layer:
    """One call of a layer function. Its name starts those of its parameters and results."""

    def __init__(self, type: str, name: str | None = None, role: Role = "forward") -> None:
        self.type, self.name, self.role = type, name or unique_name.generate(type), role
        self.block = default_main_program().current_block()
        self.origin = user_line()

    def emit(
        self,
        kernel: Kernel,
        inputs: Sequence[Variable | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        lod: LoDRule | None = None,
        specs: Sequence[Spec] | None = None,
        into: Sequence[Variable] | None = None,
        body: tuple[Operator, ...] | None = None,
    ) -> list[Variable]:
        """Appends an operator and returns its outputs.

        Their shapes are inferred, unless they depend on values and so are given as `specs`, or
        the outputs are variables that exist already, `into`. A kernel must not hold a `Variable`.
        """
        found = [None if given is None else self.variable(given) for given in inputs]
        names = tuple(None if variable is None else variable.name for variable in found)
        attrs = attrs or {}
        if lod is None:
            rank = len(found[0].shape) if found and found[0] else 0
            lod = BY_KERNEL[kernel].lod_rule(attrs, rank) if kernel in BY_KERNEL else "keep"
        operator = Operator(self.type, kernel, names, (), attrs, self.origin, lod, self.role, body)
        if into is None:
            into = [
                self.new_variable(s) for s in (infer(operator, found) if specs is None else specs)
            ]
        self.block.append(operator._replace(outputs=tuple(output.name for output in into)))
        return list(into)

    def variable(self, given: object) -> Variable:
        """`given`, which must be a variable that has a value in this layer's block."""
        return self.block.var(check_variable(given, f"An input of {self.type}").name)

    def new_variable(
        self, spec: Spec, name: str | None = None, block: Block | None = None
    ) -> Variable:
        block = block or self.block
        # Under a fresh unique_name.guard, a program that is built further meets its own names.
        while name is None or any(name in other.vars for other in block.program.blocks):
            name = unique_name.generate(f"{self.name}.tmp")
        variable = block.add(Variable(block, name, spec))
        variable.role = self.role
        return variable


def apply(
    kernel: Kernel,
    *inputs: Variable | None,
    name: str | None = None,
    spec: Spec | None = None,
    **attrs: Any,
) -> Variable:
    """A layer that is one operator of the table, and its first result."""
    layer = Layer(BY_KERNEL[kernel].name, name)
    return layer.emit(kernel, inputs, attrs, specs=spec and [spec])[0]


def initialize(variable: Variable, initializer: Kernel) -> None:
    """Makes the startup program set `variable` to `initializer(shape, dtype)`."""
    block = default_startup_program().global_block()
    if block.has_var(variable.name):
        return
    twin = block.add(copy.copy(variable))
    twin.block = block
    attrs = {"shape": twin.shape, "dtype": twin.dtype}
    block.append(Operator("initializer", initializer, (), (twin.name,), attrs, user_line()))


def persistable(name: str, spec: Spec, value: float, role: Role = "forward") -> Variable:
    """A variable that keeps its value between runs, and starts as a constant."""
    block = default_main_program().global_block()
    variable = block.add(Variable(block, name, spec, persistable=True))
    variable.stop_gradient, variable.role = True, role
    initialize(variable, lambda shape, dtype: torch.full(shape, value, dtype=dtype))
    return variable
