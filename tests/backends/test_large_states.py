"""Matrix states, which go by segment: in slices, and replayed for their backward pass."""

from unittest.mock import patch

import pytest
import torch

import unpadded as up
from reference import assert_matches_reference, first_tokens, ragged, randn
from unpadded.backends.cpu import native
from unpadded.backends.cpu.plan import KernelPlan, slices
from unpadded.backends.cpu.threads import Splitter

HEADS, KEYS, VALUES = 3, 16, 21
LENGTHS = (33, 0, 70, 1, 32)  # around the ends of segments
MIX, DECAY = randn(HEADS * VALUES, 5), randn(HEADS, KEYS, VALUES)


def outer(key, value):
    return key.unsqueeze(-1) * value.unsqueeze(-2)


def recall(query, memory):
    return (query.unsqueeze(-2) @ memory).squeeze(-2)


def gated(x, memory):
    query, key, value = x
    memory = value[..., :1, None].sigmoid() * memory + outer(key, value)
    return recall(query, memory), memory


def delta_rule(x, memory):
    query, key, value = x
    key = torch.nn.functional.normalize(key, dim=-1)
    memory = memory + outer(key, value - recall(key, memory))
    return recall(query, memory), memory


def selective(x, memory):
    """Its keys are shared among the heads, and it has a weight as large as its state."""
    query, key, value = x
    decay = (-DECAY.exp() * query.sigmoid().unsqueeze(-1)).exp()
    memory = decay * memory + outer(key, value[:, :1])
    return torch.einsum("bhkv,bv->bhk", memory, value[:, 1]), memory


def projected(x, memory):
    y, memory = gated(x, memory)
    return y.flatten(1).tanh() @ MIX, memory


def strongest(x, memory):
    """Its gradient compares a replayed state with a maximum that was saved."""
    _, key, value = x
    memory = 0.9 * memory + outer(key, value)
    return memory.amax(-2), memory


def entangled(x, memory):
    _, key, value = x
    memory = 0.5 * memory + 0.1 * memory.flip(1) * outer(key, value).tanh()
    return memory.sum(-1), memory


STEPS = [gated, delta_rule, selective, projected, strongest, entangled]


def arguments(lengths=LENGTHS):
    xs = tuple(ragged(HEADS, width, lengths=lengths) for width in (KEYS, KEYS, VALUES))
    return xs, randn(len(lengths), HEADS, KEYS, VALUES)


@pytest.mark.parametrize("step", STEPS)
def test_values_and_gradients_match_however_the_work_is_shared(step, monkeypatch):
    weights = {selective: DECAY, projected: MIX}.get(step)
    for parts, team, reverse in [(1, 1, False), (2, 1, True), (1, 2, False)]:
        with patch.object(Splitter, "__call__", return_value=(parts, team)):
            options = {"backend": "native", "weights": weights, "reverse": reverse}
            assert_matches_reference(step, *arguments(), **options)
        monkeypatch.setattr(native, "_WORK_BETWEEN_PAUSES", 0)


@pytest.mark.parametrize("step", STEPS)
def test_slices_are_found_unless_they_meet(step):
    xs, init = arguments()
    program = up.compile(step, first_tokens(xs, init), init).binding.executable.program
    plans = KernelPlan(program.forward), KernelPlan(program.backward((True, True)).loop)
    assert all(plan.replayed for plan in plans)
    assert [plan.slices > 1 for plan in plans] == [step is not entangled] * 2


def across_heads(x, memory):
    memory = gated(x, memory)[1]
    return (memory.sum((1, 2)), memory.amax((1, 2, 3)), memory.sum(-1)), memory


@pytest.mark.parametrize("step", [gated, strongest, across_heads])
def test_the_slices_of_a_bundle_reduce_into_one_result(step, monkeypatch):
    monkeypatch.setattr(slices, "_BEST_BYTES", 1024)
    xs = tuple(ragged(2, width, lengths=LENGTHS) for width in (64, 64, 18))
    init = randn(len(LENGTHS), 2, 64, 18)
    program = up.compile(step, first_tokens(xs, init), init).binding.executable.program
    plan = KernelPlan(program.forward)
    assert (plan.slices, plan.bundles) == (16, 4)
    for parts, team in [(2, 1), (1, 3)]:
        with patch.object(Splitter, "__call__", return_value=(parts, team)):
            assert_matches_reference(step, xs, init, backend="native")


@pytest.mark.parametrize(("squash", "sums"), [(torch.clone, 1), (torch.tanh, 0)])
def test_the_replay_takes_a_sum_along_unless_that_repeats_slow_work(squash, sums):
    def step(x, memory):
        memory = gated(x, memory)[1]
        return recall(x[0], squash(memory)), memory

    xs, init = arguments()
    program = up.compile(step, first_tokens(xs, init), init).binding.executable.program
    statements = KernelPlan(program.backward((True, True)).loop).statements
    assert sum(bool(s.reduction) for s in statements if s.phase.name == "REPLAY") == sums


def test_only_one_state_in_many_is_kept_for_the_backward_pass():
    (xs, init), kept = arguments([640]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        up.scan(gated, xs, init, backend="native")
    assert kept[-1].nbytes < 640 * init.nbytes / 10


def test_inference_and_a_frozen_step_go_by_segment_too():
    xs, init = arguments()
    with torch.no_grad():
        ys, final = assert_matches_reference(gated, xs, init, backend="native")
        frozen = up.compile(gated, first_tokens(xs, init), init).freeze()
        found = up.scan(frozen, xs, init)
    torch.testing.assert_close((found[0].values, found[1]), (ys.values, final))
