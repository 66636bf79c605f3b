"""Instructions as straight-line Python, in a loop that takes each step's operands from columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from unpadded.backends.torch_ops.instructions import Argument, Instruction


class StepFunction:
    """`run(columns)` needs a column for each of `arguments`, with an item for each step."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self.arguments: dict[Argument, str] = {}
        self._functions: dict[Callable[..., Any], str] = {}
        lines = [f"        {self._call(*instruction)}" for instruction in instructions]
        head = f"    for [{', '.join(self.arguments.values())}] in zip(*columns):"
        self.text = "\n".join(["def run(columns):", head, *(lines or ["        pass"])])
        scope = {name: function for function, name in self._functions.items()}
        exec(self.text, scope)
        self.run: Callable[[Iterable[Iterable[Any]]], None] = scope["run"]

    def _call(self, function: Any, arguments: Any, out: Any, options: Any) -> str:
        label = getattr(function, "func", function).__name__.strip("_")
        name = self._functions.setdefault(function, f"{label}_{len(self._functions)}")
        words = [*map(self._name, arguments), *(f"{k}={v!r}" for k, v in options.items())]
        words += [f"out={self._name(out)}"] if out else []
        return f"{name}({', '.join(words)})"

    def _name(self, argument: Argument) -> str:
        return self.arguments.setdefault(argument, f"t{len(self.arguments)}")
