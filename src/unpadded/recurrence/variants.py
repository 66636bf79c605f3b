"""The plans of steps that differ only in their floats, and making inputs of those that change."""

from __future__ import annotations

from dataclasses import dataclass, field

from unpadded.compiler.guards import Snapshot
from unpadded.compiler.refusal import Refusal
from unpadded.recurrence.plans import Plan, compile_plan
from unpadded.recurrence.work import Work


@dataclass
class Variants:
    plans: dict[tuple[str, ...], Plan | Refusal] = field(default_factory=dict)
    changing: set[int] = field(default_factory=set)  # the floats that are inputs of the plans
    fixed: set[int] = field(default_factory=set)  # those that were found not to work as inputs
    sets_itself_up: bool = False  # whether its first call makes a tensor that later ones read

    def key(self, floats: list[float]) -> tuple[str, ...]:
        if not floats:
            return ()
        return tuple(["" if at in self.changing else x.hex() for at, x in enumerate(floats)])

    def with_floats_as_inputs(
        self, work: Work, floats: list[float], snapshot: Snapshot
    ) -> Plan | None:
        """A float that has changed once will change again, so it becomes an input if it can."""
        last, now = next(reversed(self.plans), ()), self.key(floats)
        changed = {at for at, (old, new) in enumerate(zip(last, now, strict=False)) if old != new}

        def attempt(inputs: set[int]) -> Plan | None:
            trial = compile_plan(work, inputs)
            if isinstance(trial, Refusal):
                snapshot.restore()
                return None
            self.changing = inputs
            return trial

        changed -= self.fixed
        if len(changed) > 1 and (plan := attempt(self.changing | changed)):
            return plan
        for at in sorted(changed):
            if not (plan := attempt(self.changing | {at})):
                self.fixed.add(at)
            elif at == max(changed):
                return plan
        if self.changing and (plan := attempt(self.changing)):
            return plan
        self.fixed, self.changing = self.fixed | self.changing, set()
        return None
