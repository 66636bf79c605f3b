"""Operators, and the interpreter that runs a list of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from unpadded.errors import CompileError
from unpadded.fluid.errors import EnforceNotMet
from unpadded.fluid.values import Value, describe, rows_of, with_rows

Kernel: TypeAlias = Callable[..., Any]
# A kernel that "reads" LoD takes and returns `Ragged`s. The others see plain rows, and their
# results either "keep" the LoD of the first input or "drop" it.
LoDRule: TypeAlias = Literal["keep", "drop", "read"]
Role: TypeAlias = Literal["forward", "backward", "optimize"]

KERNEL_ERRORS = (ValueError, RuntimeError, IndexError, TypeError, ArithmeticError, AttributeError)


class Operator(NamedTuple):
    """`outputs = kernel(*inputs, **attrs)`.

    It refers to variables by name only. So programs can share it, and a step that holds it gives
    `scan` little to look through.
    """

    type: str
    kernel: Kernel
    inputs: tuple[str | None, ...]  # None stands for an optional input that was left out
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    origin: str  # the user's line
    lod: LoDRule = "keep"
    role: Role = "forward"
    body: tuple[Operator, ...] | None = None  # a recurrent block, which the kernel gets as `body`

    def compute(self, values: Sequence[Value | None]) -> Sequence[Value]:
        lod = self.lod
        if lod == "read":
            extra = {} if self.body is None else {"body": self.body}
            results = self.kernel(*values, **self.attrs, **extra)
        else:
            results = self.kernel(*[v if v is None else rows_of(v) for v in values], **self.attrs)
        if not isinstance(results, (tuple, list)):
            results = (results,)
        if lod == "keep" and values and values[0] is not None:
            return [with_rows(values[0], result) for result in results]
        return list(results)

    def failure(self, error: Exception, descriptions: Sequence[str | None]) -> EnforceNotMet:
        pairs = zip(self.inputs, descriptions, strict=True)
        inputs = "".join(f"\n  {name} is {text}" for name, text in pairs if text)
        return EnforceNotMet(f"{error}\nIn {self.type}, built at {self.origin}{inputs}")


def run_operators(
    operators: Sequence[Operator], values: dict[str, Value], device: torch.device
) -> None:
    """Adds the outputs of each operator to `values`. Constants are put on `device`."""
    for operator in operators:
        inputs = [None if name is None else values[name] for name in operator.inputs]
        try:
            results = operator.compute(inputs)
        except (EnforceNotMet, CompileError, torch.OutOfMemoryError):
            raise
        except KERNEL_ERRORS as error:
            found = [value if value is None else describe(value) for value in inputs]
            raise operator.failure(error, found) from error
        if not any(operator.inputs):
            results = [result.to(device) for result in results]
        values.update(zip(operator.outputs, results, strict=True))


def for_inference(operators: Sequence[Operator]) -> tuple[Operator, ...]:
    """The forward pass alone, with dropout turned off."""
    return tuple(
        operator._replace(
            attrs={**operator.attrs, **({"is_test": True} if "is_test" in operator.attrs else {})},
            body=operator.body and for_inference(operator.body),
        )
        for operator in operators
        if operator.role == "forward"
    )
