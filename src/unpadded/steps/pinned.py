"""What a step that the user holds has besides: its examples, and its Python values as they were."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from unpadded._torch import MODULE_TENSORS
from unpadded.backends.batch import Batch
from unpadded.backends.invariants import without_autocast
from unpadded.compiler.record import Arguments, OpStream
from unpadded.compiler.refusal import Refusal
from unpadded.export import Interface, LeafType
from unpadded.steps.cache import look_up
from unpadded.steps.compiling import compiling
from unpadded.steps.executable import Binding
from unpadded.steps.flat_step import FlatStep, single_tokens
from unpadded.steps.reach import ALL_ITEMS, PrivateCopy, is_proxy, walk
from unpadded.steps.rehearsal import Rehearsal
from unpadded.steps.signature import sample_of, signature_of


class Pinned:
    """`function` is a private copy of the step that shares its tensors.

    It is what runs eagerly, and what is recorded when a call needs other gradients than the
    examples did.
    """

    def __init__(
        self, step: FlatStep, batch: Batch, leaves: Arguments[Any], binding: Binding
    ) -> None:
        executable, self.precision = binding.executable, binding.executable.program.precision
        self._examples = Arguments(*([leaf.detach().clone() for leaf in part] for part in leaves))
        types = Arguments(*([*map(LeafType.of, part)] for part in leaves))
        ys = [y.leaf_type for y in executable.boundary.results[len(leaves.states) :]]
        self.interface = Interface(step.name, step.trees, types, executable.y_tree, ys)
        with compiling():
            self.function = _snapshot(step, batch, leaves, binding)
        modules = [v for v in walk(self.function).objects()[0] if issubclass(type(v), nn.Module)]
        self._tables = [vars(module).get(name, {}) for module in modules for name in MODULE_TENSORS]
        self._bindings: dict[Hashable, tuple[Binding, object]] = {}
        self._keep(signature_of(step, batch, leaves), binding)

    def look_up(
        self, step: FlatStep, signature: Hashable, batch: Batch, leaves: Arguments[Any]
    ) -> Binding | Refusal | None:
        if binding := self.recall(signature):
            return binding
        self.interface.matched(step.trees, leaves)
        answer = look_up(step, signature, batch, leaves, keeps_effects=False)
        return self._keep(signature, answer) if isinstance(answer, Binding) else answer

    def recall(self, signature: Hashable) -> Binding | None:
        binding, traits = self._bindings.get(signature, (None, None))
        return binding if binding and traits == self._traits(binding) else None

    def for_inference(self) -> Binding:
        """With the tensors that the step has now, and with nothing rounded yet."""
        step, leaves = FlatStep(self.function, self.interface.trees), self._examples
        batch = single_tokens(leaves.xs[0])
        if batch.device.type != "cpu":
            raise Refusal(f"runs on {batch.device}, and a frozen step only on the CPU")
        with torch.no_grad(), without_autocast(batch.device):
            answer = self.look_up(step, signature_of(step, batch, leaves), batch, leaves)
        if not isinstance(answer, Binding):
            raise (answer or Refusal("has a lazy module")).without_frames()
        return answer.in_precision("float32")

    def _keep(self, signature: Hashable, binding: Binding) -> Binding:
        # What the copy would store is for nobody to see.
        quiet = binding.in_precision(self.precision)._replace(
            needs_real_call=False, stores_results=None
        )
        if not binding.executable.reads_weights:
            self._bindings[signature] = quiet, self._traits(quiet)
        return quiet

    def _traits(self, binding: Binding) -> object:
        """`Module.to` changes a parameter in place, but puts a new tensor in a buffer's."""
        members = [id(tensor) for table in self._tables for tensor in table.values()]
        return members, [(t.requires_grad, t.dtype, t.is_cpu) for t in binding.tensors]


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
    stream = run.stream() if run.observation else OpStream((), (), [])
    if stream.fingerprint != binding.fingerprint or not memo.keys() <= {*map(id, stream.tensors)}:
        action = "computes something else on a copy of its objects, so its values cannot be kept"
        raise Refusal(action)
    return function
