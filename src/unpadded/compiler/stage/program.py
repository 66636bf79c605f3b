"""From a trace to its forward loop and its backward loops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from unpadded.compiler.ir import Node, Rate, ancestors, build
from unpadded.compiler.record import Trace
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage.linear import summed, without
from unpadded.compiler.stage.loop import Loop, large_states, widest_value
from unpadded.compiler.stage.precision import in_precision
from unpadded.compiler.stage.rewrites import simplify, split_sliced_products
from unpadded.compiler.stage.saving import choose_saved


class Backward(NamedTuple):
    """A backward loop, and how it connects to the forward one.

    Its inputs are the forward inputs at the positions `reads`, and then the gradients of the
    forward results at the positions `cotangents`. Its results are the gradients of the forward
    inputs at the positions `targets`.
    """

    loop: Loop
    reads: list[int]
    cotangents: list[int]
    targets: list[int]


class Program:
    """A step, staged. Its forward results are the last states, the ys, and any error flag."""

    def __init__(self, trace: Trace, precision: str = "float32") -> None:
        self.precision = precision
        self.states = trace.arguments.states
        ys, sources = len(trace.ys), list(trace.gradients)
        flags = [trace.error_flag] if trace.error_flag else []
        graph = build.substitute([*trace.outputs, *trace.gradients.values(), *flags], trace.noise)
        graph = build.rewrite(graph, simplify)
        outputs, flags = graph[: len(trace.outputs)], graph[len(graph) - len(flags) :]
        gradients = graph[len(outputs) : len(graph) - len(flags)]
        gradients = split_sliced_products(gradients, keep=set(ancestors(outputs)))
        # The backward pass may read a state that no output depends on.
        available = [*outputs, *self.states]
        forward = Loop(trace.inputs, self.states, outputs[ys:], outputs[:ys] + flags, [], [], False)
        next_states = dict(zip(self.states, outputs[ys:], strict=True))
        large = {state: next_states[state] for state in large_states(forward) if sources}
        widest = widest_value(ancestors(outputs))
        saved, replayable = choose_saved(available, gradients, widest, large)
        restored = {
            node: build.placeholder(f"saved {at}", node.size, node.dtype, Rate.TOKEN)
            for at, node in enumerate(saved)
        }
        forward = replace(forward, saved=saved, replayable=replayable).rewritten(list)
        self.forward = in_precision(forward, precision)
        replays = build.substitute(list(replayable.values()), restored)
        self._replayable = dict(zip(map(restored.__getitem__, replayable), replays, strict=True))
        self.cotangents = [*trace.cotangents[ys:], *trace.cotangents[:ys], *[None] * len(flags)]
        self._gradients = dict(zip(sources, build.substitute(gradients, restored), strict=True))
        _check_opaque_work_leaves_the_loop(self._gradients)
        self.is_differentiable = bool(sources)
        self._restored = list(restored.values())
        self._backwards: dict[tuple[bool, ...], Backward] = {}

    def backward(self, given: tuple[bool, ...]) -> Backward:
        """The backward loop for when only the results that are `given` have a gradient."""
        if given not in self._backwards:
            live, gradients = self._live_gradients(given)
            key = tuple(cotangent in live for cotangent in self.cotangents)
            if key not in self._backwards:
                self._backwards[key] = self._stage_backward(live, gradients)
            self._backwards[given] = self._backwards[key]
        return self._backwards[given]

    def _live_gradients(self, given: Sequence[bool]) -> tuple[set[Node], dict[Node, Node]]:
        """A state that gets a gradient from one step hands one to the step before, and so on."""
        live = {c for c, is_given in zip(self.cotangents, given, strict=True) if c and is_given}
        while True:
            absent = {c for c in self.cotangents if c} - live
            found = without(list(self._gradients.values()), absent)
            gradients = {n: g for n, g in zip(self._gradients, found, strict=True) if g}
            pairs = zip(self.states, self.cotangents, strict=False)
            reached = {c for state, c in pairs if c and state in gradients}
            if reached <= live:
                return live, gradients
            live |= reached

    def _stage_backward(self, live: set[Node], gradients: dict[Node, Node]) -> Backward:
        inputs = list(self.forward.inputs)
        given = {at: c for at, c in enumerate(self.cotangents) if c and c in live}
        carried = {
            state: gradients.get(state) or build.constant(0, state.size, state.dtype)
            for at, state in enumerate(self.states)
            if at in given
        }
        emitted = {node: g for node, g in gradients.items() if node.rate is Rate.TOKEN}
        computed = set(ancestors([*carried.values(), *emitted.values()]))
        sums = {
            node: build.spread(summed(gradient, node.rate, computed), node.ragged_axis)
            for node, gradient in gradients.items()
            if not node.varies
        }

        parts = carried, emitted, sums, self._replayable
        used = set(ancestors(node for part in parts for node in part.values()))
        reads = [at for at, node in enumerate(inputs) if node in used]
        cotangents = list(given)
        loop = Loop(
            inputs=[*(inputs[at] for at in reads), *(given[at] for at in cotangents)],
            states=[given[at] for at in cotangents if at < len(self.states)],
            next_states=list(carried.values()),
            emitted=list(emitted.values()),
            sums=list(sums.values()),
            saved=self._restored,
            is_backward=True,
            replayable=self._replayable,
        )
        targets = [inputs.index(node) for node in (*carried, *emitted, *sums)]
        return Backward(
            in_precision(loop.rewritten(list), self.precision), reads, cotangents, targets
        )


def _check_opaque_work_leaves_the_loop(gradients: dict[Node, Node]) -> None:
    def stuck(roots: Iterable[Node]) -> list[Node]:
        return [node for node in ancestors(roots) if node.kind == "opaque" and node.varies]

    if stuck(gradients.values()):
        moved = (g if n.varies else summed(g, n.rate, ()) for n, g in gradients.items())
        if left := stuck(moved):
            raise Refusal(
                f"needs {left[0].function.name} for each token", "Compute that before the scan"
            )
