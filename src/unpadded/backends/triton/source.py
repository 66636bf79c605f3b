"""The text of a Python function, written one assignment at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from unpadded.backends.triton.tiles import all_of


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def variable(self, expression: str, prefix: str = "v") -> str:
        """A new name, which may be assigned to again."""
        name = f"{prefix}{len(self.lines)}"
        self.line(f"{name} = {expression}")
        return name

    def let(self, expression: str) -> str:
        """A name for `expression`: the one that it already has, if that is in scope."""
        if expression.isidentifier():
            return expression
        if expression not in self._names:
            self._names[expression] = self.variable(expression)
        return self._names[expression]

    def where(self, conditions: Sequence[str], value: str, otherwise: str) -> str:
        if not conditions:
            return value
        return self.let(f"tl.where({all_of(conditions)}, {value}, {otherwise})")

    @contextmanager
    def chunks(self, extent: int, depth: int, name: str = "start") -> Iterator[str]:
        """Repeats the code that is written inside for each start of `depth` out of `extent`."""
        if depth >= extent:
            yield "0"
        else:
            with self.block(f"for {name} in range(0, {extent}, {depth})"):
                yield name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        outside, self._names = self._names, dict(self._names)
        self._depth += 1
        yield
        self._depth -= 1
        self._names = outside
