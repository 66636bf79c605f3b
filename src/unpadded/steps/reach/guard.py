"""A *guard*: straight-line code that reads what a walk read, and tests that it is still alike."""

from __future__ import annotations

import marshal
import weakref
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any, TypeAlias

from unpadded.steps.reach.routes import Route

# Gives the objects that a step reaches and its numbers, or `None` if more than those has changed.
Guard: TypeAlias = Callable[[Any], tuple[list[Any], bytes] | None]


class GuardWriter:
    """Value number 3 is the guard's variable `v3`, and the step is `v0`.

    Code is given with a `{}` for each constant, so that no text of the user's becomes code.
    """

    def __init__(self, step: Any) -> None:
        self.values: list[Any] = [step]
        self.routes: list[Route] = [("step",)]
        self.numbers: list[str] = []  # expressions whose values may change from call to call
        self._firsts: dict[int, int] = {}  # where each object first is among the values, by its id
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"dumps": marshal.dumps}

    def write(self, line: str, *constants: Any) -> None:
        names = {f"c{at}": value for at, value in enumerate(constants, len(self._constants))}
        self._constants |= names
        self._lines.append(line.format(*names))

    def test(self, condition: str, *constants: Any) -> None:
        self.write(f"if not ({condition}): return", *constants)

    def test_is(self, expression: str, value: Any) -> None:
        """Weakly, so that a guard keeps no class or code of the user's alive."""
        self.test(f"{expression} is {{}}()", weakref.ref(value))

    def read(self, value: Any, route: Route, expression: str, *constants: Any) -> int:
        self.write(f"v{len(self.values)} = {expression}", *constants)
        self.values.append(value)
        self.routes.append(route)
        return len(self.values) - 1

    def first(self, at: int) -> int:
        """Where this object was first met. Such aliases have to remain."""
        if (first := self._firsts.setdefault(id(self.values[at]), at)) != at:
            self.test(f"v{at} is v{first}")
        return first

    def objects(self) -> tuple[list[Any], list[Route]]:
        """Each once, in the order that the guard gives them."""
        firsts = self._firsts.values()
        return [self.values[at] for at in firsts], [self.routes[at] for at in firsts]

    def guard(self) -> Guard:
        def listed(positions: Iterable[int]) -> str:
            return f"[{', '.join(f'v{at}' for at in positions)}]"

        firsts = self._firsts.values()
        apart = [at for at in firsts if type(self.values[at]) not in (dict, CellType)]
        self.test(f"len(set(map(id, {listed(apart)}))) == {len(apart)}")
        # Unlike ==, marshal tells 0.0 from -0.0 and 1 from 1.0.
        self.write(f"return {listed(firsts)}, dumps([{', '.join(self.numbers)}], 2)")
        body = "".join(f"  {line}\n" for line in self._lines)
        # A value that has gone, or has another form, raises an error of one sort or another.
        exec(f"def guard(v0):\n try:\n{body} except Exception: return", self._constants)
        guard: Guard = self._constants.pop("guard")
        return guard
