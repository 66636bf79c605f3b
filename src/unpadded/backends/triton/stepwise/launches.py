"""The launches of one step."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from unpadded.backends.triton.body import Inputs, LoopBody, Outputs
from unpadded.backends.triton.stepwise import replay
from unpadded.backends.triton.stepwise.kernel import StepKernel
from unpadded.backends.triton.stepwise.nests import StepNest, nests_of
from unpadded.backends.triton.stepwise.plan import StepPlan
from unpadded.backends.triton.stepwise.products import BlasProduct, products_for
from unpadded.backends.triton.stepwise.time_loop import TimeLoop
from unpadded.compiler.ir import Node

# A stage with more terms to a row than this is spread over programs, at the price of a launch.
_MOST_FOR_ONE_PROGRAM = 2**14


class Stepwise:
    def __init__(self, body: LoopBody) -> None:
        self.body, self.plan = body, StepPlan(body)
        self._replays = replay.Replays(self.prepare)
        self.checks: list[Node] = []
        self.launches: list[BlasProduct | StepKernel] = []
        for level, stages in groupby(self.plan.stages, lambda stage: stage.level):
            if level % 2:
                for node in self.plan.stages[next(stages)]:
                    self.launches += products_for(node, self.plan)
                continue
            for together in _kernels([nests_of(self.plan, stage) for stage in stages]):
                name = f"{'backward' if body.is_backward else 'forward'}_{len(self.launches)}"
                self.launches.append(StepKernel(name, self.plan, together, self.checks))

    def source(self) -> str:
        return "\n".join(
            each.text if isinstance(each, StepKernel) else f"# {each}\n" for each in self.launches
        )

    def describe(self) -> str:
        kernels = sum(isinstance(each, StepKernel) for each in self.launches)
        counts = {"product": len(self.launches) - kernels, "kernel": kernels}
        products, others = (f"{n} {what}{'s' * (n != 1)}" for what, n in counts.items())
        return f"stepwise, with {products} and {others} a step"

    def prepare(self, inputs: Inputs) -> TimeLoop:
        return TimeLoop(self.body, self.plan.homes.values(), self.launches, self.checks, inputs)

    def __call__(self, inputs: Inputs) -> Outputs:
        if replay.is_wanted() and (replayed := self._replays.run(inputs)) is not None:
            return replayed
        loop = self.prepare(inputs)
        loop.run()
        return loop.outputs()


def _kernels(stages: list[list[StepNest]]) -> Iterator[list[list[StepNest]]]:
    """Neighbouring stages that are all small share a kernel."""

    def is_small(nests: list[StepNest]) -> bool:
        return all(nest.size * nest.terms <= _MOST_FOR_ONE_PROGRAM for nest in nests)

    for are_small, run in groupby(stages, is_small):
        neighbours = list(run)
        yield from [neighbours] if are_small else ([stage] for stage in neighbours)
