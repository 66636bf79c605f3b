"""Finding a step's plan again at later calls, and compiling one when there is none."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from unpadded.compiler.guards import Fingerprint, Snapshot, fingerprint
from unpadded.compiler.refusal import Refusal
from unpadded.recurrence.eager import for_its_errors, take
from unpadded.recurrence.plans import Failure, Plan, compile_plan, compiling
from unpadded.recurrence.recompiles import count_compile
from unpadded.recurrence.variants import Variants
from unpadded.recurrence.work import Work

MAX_STEPS, MAX_VARIANTS = 256, 8

T = TypeVar("T")


_steps: dict[Hashable, Variants] = {}


def find_plan(work: Work) -> tuple[Plan | Refusal | None, Fingerprint]:
    """The plan is `None` if the step has lazy modules, which its first run has to set up."""
    found, signature = fingerprint(work.step.function), _signature(work)
    variants = _steps.get((signature, found.key))
    if variants and (plan := variants.plans.get(variants.key(found.floats))):
        return plan, found
    if any(map(nn.parameter.is_lazy, found.tensors)):
        return None, found
    with compiling:
        if variants and variants.sets_itself_up:
            _run_first_step(work)
            return _find_or_compile(work, signature, None)
        return _find_or_compile(work, signature, Snapshot(work.step.function))


def _find_or_compile(
    work: Work, signature: Hashable, untouched: Snapshot | None
) -> tuple[Plan | Refusal, Fingerprint]:
    """`untouched` is the step before any of its calls, or `None` once it has set itself up."""
    step = work.step.function
    before = fingerprint(step)  # anew, since another thread may have held the lock
    variants = _steps.get((signature, before.key)) or Variants()
    if plan := variants.plans.get(variants.key(before.floats)):
        return plan, before
    snapshot = untouched or Snapshot(step)
    plan = variants.with_floats_as_inputs(work, before.floats, snapshot) or compile_plan(work)
    if isinstance(plan, Refusal):
        snapshot.restore()
    if isinstance(plan, Failure):
        for_its_errors(work.step, work.batch, work.leaves())
    # Again, since a step may set itself up, or count its calls, when it runs.
    found = fingerprint(step)
    if untouched and isinstance(plan, Plan) and _reads_new_tensors(plan, before, found):
        # They were made from the recording's rows, and have to be made from the real ones.
        untouched.restore()
        key = fingerprint(step).key
        _run_first_step(work)
        if fingerprint(step).key != key:
            store(_steps, (signature, key), Variants(sets_itself_up=True), MAX_STEPS)
        return _find_or_compile(work, signature, None)
    if before.key != found.key:
        is_alike = len(before.floats) == len(found.floats)
        variants = Variants({}, variants.changing, variants.fixed) if is_alike else Variants()
    store(variants.plans, variants.key(found.floats), plan, MAX_VARIANTS)
    store(_steps, (signature, found.key), variants, MAX_STEPS)
    if isinstance(plan, Plan):
        count_compile(work, signature, variants.key(found.floats))
    return plan, found


def _reads_new_tensors(plan: Plan, before: Fingerprint, after: Fingerprint) -> bool:
    old = set(map(id, before.tensors))
    return any(at >= 0 and id(after.tensors[at]) not in old for at in plan.weights)


def _run_first_step(work: Work) -> None:
    batch, leaves = work.batch, work.leaves()
    lengths = np.diff(batch.offsets)
    rows = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)]
    tokens = batch.offsets[rows + 1] - 1 if batch.reverse else batch.offsets[rows]
    indices = (torch.from_numpy(index).to(batch.device) for index in (tokens, rows, rows))
    parts = zip(leaves, indices, strict=True)
    work.step(*([take(leaf, index) for leaf in part] for part, index in parts))


def store(cache: dict[Any, T], key: Hashable, value: T, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


def _signature(work: Work) -> Hashable:
    step, tensors = work.step, work.tensors
    parts: list[Hashable] = [step.x_tree, step.state_tree, step.static_tree, work.ragged_axes]
    for t in (*tensors.xs, *tensors.statics):
        parts += type(t), t.shape[1:], t.dtype, t.requires_grad
    for t in tensors.states:
        parts += type(t), t.shape[1:], t.dtype
    return *parts, work.batch.device, torch.is_grad_enabled(), torch.get_default_dtype()
