"""The native searches, against the eager ones."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from backends.harness import threads
from reference import ragged
from unpadded.backends.cpu import native


class Speller(nn.Module):
    def __init__(self, vocabulary=23, width=16):
        super().__init__()
        self.embed, self.cell = nn.Embedding(vocabulary, width), nn.GRUCell(width, width)
        self.output = nn.Linear(width, vocabulary)
        self.double().output.bias.data[3] += 0.5  # so that sequences end at different lengths

    def forward(self, token, h, memory=None):
        if memory is not None:
            h = h + ((memory * h.unsqueeze(1)).sum(2, keepdim=True).softmax(1) * memory).sum(1)
        h = self.cell(self.embed(token), h)
        return (4 * self.output(h)).log_softmax(1), h


def prompt(batch, width=16):
    return torch.randint(1, 23, (batch,)), torch.randn(batch, width, dtype=torch.float64)


@torch.no_grad()
def decoded(step, *arguments, beam=3, **options):
    tokens, state = up.generate(step, *arguments, return_state=True, **options)
    hypotheses, scores = up.beam_search(step, *arguments, beam=beam, **options)
    return tokens.tolist(), hypotheses.tolist(), state, scores.flat_values


def assert_same(found, wanted):
    assert found[:2] == wanted[:2]
    torch.testing.assert_close(found[2:], wanted[2:])


@pytest.mark.parametrize("has_memory", [False, True])
@pytest.mark.parametrize("form", ["native", "torch", "compiled", "frozen"])
def test_every_form_of_a_step_decodes_alike(form, has_memory):
    step, (first, init) = Speller(), prompt(60)
    memory = ragged(16, lengths=torch.randint(0, 6, (60,)).tolist()) if has_memory else None
    options = {"eos": 3, "max_length": 12, "static": memory}
    wanted = decoded(step, first, init, backend="eager", **options)
    assert len({*map(len, wanted[0])}) > 2
    if form in ("compiled", "frozen"):
        step, form = up.compile(step, first, init, memory), form == "frozen"
        step, form = step.freeze() if form else step, "auto"
    assert_same(decoded(step, first, init, backend=form, **options), wanted)


@pytest.mark.parametrize("vocabulary", [2, 5, 37])
@pytest.mark.parametrize("beam", [1, 2, 7])
def test_ties_are_broken_alike(vocabulary, beam):
    table = -torch.randint(0, 2, (vocabulary, vocabulary)).float()
    arguments = lambda token, n: (table[token], n + 1), torch.arange(vocabulary), table[:, 0]
    options = {"eos": 1, "max_length": 6, "beam": beam}
    assert_same(*(decoded(*arguments, backend=name, **options) for name in ("native", "eager")))


def test_a_long_search_pauses_and_grows(monkeypatch):
    monkeypatch.setattr(native, "_WORK_BETWEEN_PAUSES", 10**5)
    arguments, options = (Speller(), *prompt(5)), {"eos": None, "max_length": 300}
    assert_same(*(decoded(*arguments, backend=name, **options) for name in ("native", "eager")))


def test_threads_change_nothing():
    arguments, options = (Speller(width=128), *prompt(40, 128)), {"eos": 3, "max_length": 9}
    wanted = decoded(*arguments, backend="eager", **options)
    with threads(3), ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: decoded(*arguments, **options), range(6)):
            assert_same(found, wanted)


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_generation_resumes_from_its_state(backend):
    step, (first, init), options = Speller(), prompt(4), {"eos": None, "backend": backend}
    start, state = up.generate(step, first, init, max_length=5, return_state=True, **options)
    rest = up.generate(step, start[:, -1], state, max_length=4, **options)
    whole = up.generate(step, first, init, max_length=9, **options)
    assert torch.cat([start, rest], dim=1).tolist() == whole.tolist()


def test_a_random_step_draws_anew_for_each_row_and_token():
    def step(token, state):
        return torch.rand_like(F.one_hot(token, 4).float()), state

    first = torch.zeros(4000, dtype=torch.int64)
    tokens = up.generate(step, first, None, eos=None, max_length=2, backend="native").to_padded()
    shares = (4 * tokens[:, 0] + tokens[:, 1]).bincount() / len(first)
    assert (shares - 1 / 16).abs().max() < 4.5 * math.sqrt(1 / 16 / len(first))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_token_outside_the_table_is_an_error(is_frozen):
    table, first = torch.eye(3, 4).roll(1, 1), torch.tensor([0])

    def step(token, state):
        return table[token], state

    step = up.compile(step, first, None).freeze() if is_frozen else step
    with pytest.raises(IndexError, match="3"):
        up.generate(step, first, None, eos=None, max_length=9)


def test_a_step_that_cannot_compile_decodes_with_one_warning():
    def step(token, state):
        return torch.eye(5)[token - int(token[0] > 0)], state

    arguments, options = (step, torch.tensor([3]), None), {"eos": 0, "max_length": 9}
    with pytest.warns(up.FallbackWarning) as caught:
        assert up.generate(*arguments, **options).tolist() == [[2, 1, 0]]
    assert len(caught) == 1
    with pytest.raises(up.CompileError):
        up.generate(*arguments, **options, backend="native")


def test_under_torch_compile():
    step, (first, init) = Speller(), prompt(3)

    def decode(init):
        options = {"eos": 3, "max_length": 5}
        hypotheses, _ = up.beam_search(step, first, 2 * init, beam=2, **options)
        return up.generate(step, first, init, **options).flat_values, hypotheses.flat_values

    torch.testing.assert_close(torch.compile(decode, backend="eager")(init), decode(init))
