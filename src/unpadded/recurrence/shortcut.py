"""The commonest call, when one like it has been made before: a `Ragged` of one level, a tensor or a
tuple of them for a state, and the native loop.

Checking a call and choosing its backend take as long as tens of steps do. The shortcut remembers
what they led to. It decides nothing itself, and leaves any call that is in doubt to them.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unpadded._torch import is_any_autocast_enabled, is_transforming
from unpadded._tree import Tree
from unpadded.backends.batch import Batch, Runner
from unpadded.compiler.guards import Fingerprint, fingerprint
from unpadded.compiler.record import Arguments, is_swapping
from unpadded.ragged import Ragged, checked_offsets
from unpadded.ragged.container import unchecked
from unpadded.recurrence.bridge import Compiled
from unpadded.recurrence.cache import store
from unpadded.recurrence.call import Call
from unpadded.recurrence.choice import choose, requested
from unpadded.recurrence.plans import Plan, compiling
from unpadded.recurrence.step import FlatStep, Step
from unpadded.recurrence.work import Work

_MAX_ROUTES = 64


class _Route(NamedTuple):
    plan: Plan
    runner: Runner
    python_values: Hashable
    trees: tuple[Tree, Tree, Tree]


_routes: dict[Hashable, _Route | None] = {}


def take_shortcut(
    step: Step, xs: Ragged, init: Any, reverse: bool, backend: str
) -> tuple[Any, Any] | None:
    """What `scan` returns, or `None` if the call has to go the long way."""
    tokens, backend, is_tuple = xs.values, requested(backend), type(init) is tuple
    if backend not in ("auto", "native") or type(tokens) is not Tensor or not callable(step):
        return None
    if is_transforming() or is_swapping() or is_any_autocast_enabled():
        return None
    batch = Batch(checked_offsets(xs), bool(reverse), tokens.device, {})
    states, rows = init if is_tuple else (init,), (batch.sequences,)
    traits = [is_tuple, tokens.shape[1:], tokens.dtype, tokens.requires_grad, batch.device]
    for state in states:
        if type(state) is not Tensor or (shape := state.shape)[:1] != rows or not state.is_cpu:
            return None
        traits += shape[1:], state.dtype
    if batch.tokens == 0:
        return None
    found = fingerprint(step)
    signature = found.key, torch.is_grad_enabled(), torch.get_default_dtype(), *traits
    if not (route := _routes.get(signature)) and signature not in _routes:
        route = _route_of(Call(step, xs, init, None, reverse, -1), found, backend)
        with compiling:
            store(_routes, signature, route, _MAX_ROUTES)
    if not route or route.python_values != found.python_values:
        return None

    work = Work(FlatStep(step, *route.trees), batch, Arguments([tokens], states, ()), ())
    compiled = Compiled(work, route.plan, found, "native", route.runner, backend == "auto")
    ys, final = compiled.run(recomputes=False)
    ys = list(map(unchecked, ys, repeat(xs.offsets)))
    return route.plan.y_tree.build(ys), tuple(final) if is_tuple else final[0]


def _route_of(call: Call, found: Fingerprint, backend: str) -> _Route | None:
    step, compiled = call.step, choose(call.step, call.batch, call.leaves, backend).compiled
    if not compiled or compiled.backend != "native":
        return None
    # A step may have set itself up as it was compiled, and then the plan is not for `found`.
    same_tensors = list(map(id, compiled.found.tensors)) == list(map(id, found.tensors))
    if compiled.found.python_values != found.python_values or not same_tensors:
        return None
    trees = step.x_tree, step.state_tree, step.static_tree
    return _Route(compiled.plan, compiled.runner, found.python_values, trees)
