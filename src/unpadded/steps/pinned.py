"""What a step that the user holds has besides: its examples, and its Python values as they were."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments, OpStream
from unpadded.compiler.refusal import Refusal
from unpadded.steps.cache import look_up
from unpadded.steps.compiling import compiling
from unpadded.steps.executable import Binding
from unpadded.steps.flat_step import FlatStep, describe
from unpadded.steps.reach import ALL_ITEMS, PrivateCopy, is_proxy, walk
from unpadded.steps.rehearsal import Rehearsal
from unpadded.steps.signature import sample_of, signature_of


class Pinned:
    """`function` is a private copy of the step that shares its tensors.

    It is what runs eagerly, and what is recorded when a call needs other gradients than the
    examples did.
    """

    def __init__(
        self, step: FlatStep, batch: Batch, leaves: Arguments[Any], binding: Binding, backend: str
    ) -> None:
        self.backend, self._trees, self._tensors = backend, step.trees, binding.tensors
        self._examples = [describe(leaf, batch.sequences) for leaf in leaves.leaves]
        with compiling():
            self.function = _snapshot(step, batch, leaves, binding)
        self._bindings: dict[Hashable, Binding] = {}
        self._keep(signature_of(step, batch, leaves), binding)

    def check(self, step: FlatStep, leaves: Arguments[Any]) -> None:
        """Raises unless these arguments are like the examples, whose trees may differ in order."""
        examples, roots = iter(self._examples), ("x", "state", "static")
        for ours, theirs, given, root in zip(self._trees, step.trees, leaves, roots, strict=True):
            matched = ours.leaves_of(theirs.build(given), root)
            for name, leaf, example in zip(ours.names(root), matched, examples, strict=False):
                if (actual := describe(leaf, len(leaf))) != example:
                    raise ValueError(
                        f"{name} is {actual}, but {step.name} was compiled for {example}. "
                        "Compile it again, with an example of this shape and dtype."
                    )

    def look_up(
        self, step: FlatStep, signature: Hashable, batch: Batch, leaves: Arguments[Any]
    ) -> Binding | Refusal | None:
        if binding := self._bindings.get(self._key(signature)):
            return binding
        self.check(step, leaves)
        answer = look_up(step, signature, batch, leaves, must_store=False)
        return self._keep(signature, answer) if isinstance(answer, Binding) else answer

    def _keep(self, signature: Hashable, binding: Binding) -> Binding:
        # What the copy would store is for nobody to see.
        self._bindings[self._key(signature)] = quiet = binding._replace(is_called=False, keeps=None)
        return quiet

    def _key(self, signature: Hashable) -> Hashable:
        return signature, *[(t.requires_grad, t.dtype, t.is_cpu) for t in self._tensors]


def _snapshot(step: FlatStep, batch: Batch, leaves: Arguments[Any], binding: Binding) -> Any:
    reach, sample = walk(step.function), sample_of(step, batch, leaves)
    objects, routes = reach.objects()
    # The walk cannot see into a proxy, such as a configuration, which may know how to copy itself.
    memo, deep = {id(tensor): tensor for tensor in binding.tensors}, {}
    for value, route in zip(objects, routes, strict=True):
        if is_proxy(type(value)):
            with suppress(Exception):
                deep[(*route, ALL_ITEMS)] = copy.deepcopy(value, dict(memo))
    function = PrivateCopy(objects, routes, shares_tensors=True, replacements=deep).step
    run = Rehearsal(step, PrivateCopy(*walk(function).objects()), sample)
    stream = run.stream() if run.seen else OpStream((), (), [])
    if stream[:2] != binding.run or not memo.keys() <= {*map(id, stream.tensors)}:
        action = "computes something else on a copy of its objects, so its values cannot be kept"
        raise Refusal(action)
    return function
