"""The short way from the arguments of `scan` to a kernel, for a small call like an earlier one.

What it has not seen, or cannot finish, it leaves to the long way, which has the messages.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch

from unpadded import _torch
from unpadded._tree import Tree, flatten
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments, is_intercepting
from unpadded.compiler.refusal import is_about_values
from unpadded.ragged import Ragged, checked_offsets
from unpadded.ragged.container import unchecked
from unpadded.recurrence.call import Call
from unpadded.steps.cache import recall
from unpadded.steps.compiled import CompiledStep, unwrapped
from unpadded.steps.compiling import lock
from unpadded.steps.executable import Binding
from unpadded.steps.flat_step import FlatStep, Step
from unpadded.steps.search import store
from unpadded.steps.signature import signature_of

MAX_ROWS = 256  # tokens or sequences, past which sizes seldom repeat and the kernel takes the time
MAX_FORMS = 512
_traits = attrgetter("layout", "__class__", "shape", "dtype", "requires_grad", "is_cpu")
_values = attrgetter("values")

forms: dict[Hashable, ScanForm] = {}


def take_apart(xs: Any, init: Any, reverse: bool) -> tuple[Hashable, Sequence[Any]]:
    """The key of a call's form, or `None`, and the arguments that `ScanForm.run` ends with."""
    if is_intercepting() or _torch.is_transforming() or _torch.is_profiling():
        return None, ()
    (tokens, x_tree), (states, state_tree) = flatten(xs), flatten(init)
    raggeds = tokens if {*map(type, tokens)} == {Ragged} else []
    tokens = [*map(_values, raggeds)] or tokens
    modes = reverse, torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
    try:
        key = x_tree, state_tree, modes, not raggeds, *map(_traits, tokens + states)
    except (AttributeError, RuntimeError):  # a leaf is no plain tensor: a Ragged has no layout
        return None, ()
    return key, (raggeds, tokens, states, state_tree)


def remember(key: Hashable, call: Call, compiled: CompiledStep) -> None:
    """Once the long way has checked a call, and found its program."""
    batch, executable = call.batch, compiled.binding.executable
    if max(batch.counts) > MAX_ROWS or compiled.backend != "native" or not executable.is_direct:
        return
    with lock:
        if not (form := forms.get(key)):
            store(forms, key, form := ScanForm(call), MAX_FORMS)
        if form not in executable.launches:
            loop: Any = executable.forward("native")
            launch = loop.launch_for(form.batch, executable.result_shapes(batch))
            store(executable.launches, form, launch, MAX_FORMS)


class ScanForm:
    """What holds for all calls with the same key, whatever their steps. `batch` is the first's."""

    def __init__(self, call: Call) -> None:
        self.batch, self._trees = call.batch, call.step.trees
        self._signature = signature_of(call.step, call.batch, call.leaves)
        self._offsets = call.batch.offsets.tolist()

    def run(
        self,
        step: Step,
        backend: str,
        raggeds: list[Ragged],
        xs: list[Any],
        states: list[Any],
        state_tree: Tree,
    ) -> tuple[Any, Any] | None:
        function, pinned, backend, keeps_effects = unwrapped(step, backend)
        if backend != "auto" and backend != "native":
            return None
        signature = self._signature
        binding = pinned.recall(signature) if pinned else recall(function, signature, keeps_effects)
        if type(binding) is not Binding or binding.needs_real_call or binding.stores_results:
            return None
        executable = binding.executable
        if not (launch := executable.launches.get(self)) or not (batch := self._batch_of(raggeds)):
            return None

        tokens, y_tree = xs if raggeds else [x.flatten(0, 1) for x in xs], executable.y_tree
        if batch is not self.batch or torch.is_grad_enabled():
            flat = FlatStep(function, self._trees)
            compiled = CompiledStep(flat, binding, backend, keeps_effects)
            ys, final = compiled.run(batch, Arguments(tokens, states, ()))
            y_tree = flat.y_tree or y_tree
        else:
            try:
                results, _ = launch(batch, [*tokens, *states, *binding.tensors, *binding.scalars])
            except Exception as error:
                if is_about_values(error):
                    return None
                raise
            ys, final = results[len(states) :], results[: len(states)]
        if raggeds:
            ys = [*map(unchecked, ys, repeat(raggeds[-1].offsets))]
        else:
            ys = [torch.unflatten(y, 0, xs[0].shape[:2]) for y in ys]
        return y_tree.build(ys), state_tree.build(final)

    def _batch_of(self, raggeds: list[Ragged]) -> Batch | None:
        """The key tells how many tokens they have, but not how those are cut."""
        cuts = [r.offsets.tolist() for r in raggeds if r.offsets.dtype is torch.int64]
        if cuts.count(self._offsets) == len(raggeds):
            return self.batch
        offsets = checked_offsets(raggeds[0])
        if len(offsets) != len(self._offsets) or cuts.count(cuts[0]) < len(raggeds):
            return None
        return Batch(offsets, self.batch.reverse, self.batch.device, {})
