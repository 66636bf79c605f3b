"""`generate` and `beam_search`, against brute force and loops over one dense sequence."""

import doctest
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import unpadded as up
from reference import assert_close, map_leaves, ragged, randn
from unpadded.recurrence import decoding
from unpadded.recurrence.decoding import beam_search, generate

EOS = 0
KINDS = ("no static", "dense static", "ragged static", "ragged state")


@pytest.fixture(autouse=True, params=["native", "eager"])
def each_backend(request, monkeypatch):
    monkeypatch.setenv("UNPADDED_BACKEND", request.param)


class Problem:
    """A random model, and a batch for it. With `holes`, some tokens cannot follow others."""

    def __init__(self, seed, vocabulary, holes=False):
        torch.manual_seed(seed)
        self.kind, self.vocabulary = KINDS[seed % len(KINDS)], vocabulary
        self.embedding, self.output = randn(vocabulary + 1, 4), randn(4, vocabulary)
        self.banned = torch.rand(vocabulary + 1, vocabulary) < (0.4 if holes else 0)
        lengths = torch.randint(0, 5, (random.Random(seed).randint(2, 5),)).tolist()
        batch = len(lengths)
        self.first = torch.randint(0, vocabulary + 1, (batch,))
        self.init = {"h": randn(batch, 4), "more": (torch.zeros(batch, dtype=torch.int64), None)}
        self.static = None if self.kind == "no static" else [randn(batch, 4)]
        if self.kind.startswith("ragged"):
            self.static.append(ragged(4, lengths=lengths))
        if self.kind == "ragged state":
            self.init["coverage"] = ragged(1, lengths=lengths)
            self.init["past"] = ragged(4, lengths=lengths[::-1])

    def step(self, token, state, static=()):
        h, count = state["h"].roll(1, 1) + self.embedding[token], state["more"][0]
        state = {**state, "more": (count + 1, None)}
        if static:
            h = h + static[0]
        if len(static) > 1:
            scores = (static[1] * h.unsqueeze(1)).sum(2, keepdim=True) - state.get("coverage", 0)
            h = h + (scores.softmax(1) * static[1]).sum(1)
        if "coverage" in state:
            state["coverage"] = state["coverage"] + scores.softmax(1)
            state["past"] = torch.cat([state["past"], h.unsqueeze(1)], dim=1)
            h = h + state["past"].mean(1)
        log_probs = (h.tanh() @ self.output * (1 + 0.1 * count.unsqueeze(1))).log_softmax(1)
        return log_probs.masked_fill(self.banned[token], -math.inf), {**state, "h": h.tanh()}

    def run(self, decode, **options):
        options["backend"] = "eager" if self.kind == "ragged state" else "auto"
        return decode(self.step, self.first, self.init, static=self.static, eos=EOS, **options)

    def search_alone(self, row, max_length, beam=None, length_penalty=0.0):
        """`(tokens, score)` pairs, from a search that never stops early. No beam is brute force."""
        init, static = map_leaves(lambda leaf: leaf[row][None], (self.init, self.static or ()))
        live, ended = [([int(self.first[row])], 0.0, init)], []
        for length in range(1, max_length + 1):
            longer = []
            for tokens, total, state in live:
                log_probs, state = self.step(torch.tensor(tokens[-1:]), state, static)
                pairs = enumerate(log_probs[0])
                longer += [([*tokens, t], total + p, state) for t, p in pairs if p > -math.inf]
            live = []
            for tokens, total, state in sorted(longer, key=lambda h: -h[1].item())[:beam]:
                if tokens[-1] == EOS or length == max_length:
                    ended.append((tokens[1:], total / length**length_penalty))
                else:
                    live.append((tokens, total, state))
        return sorted(ended, key=lambda h: -h[1].item())[:beam]

    def all_alone(self, *args):
        return [self.search_alone(row, *args) for row in range(len(self.first))]


def assert_found(result, wanted):
    tokens, scores = result
    assert tokens.tolist() == [[tokens for tokens, _ in found] for found in wanted]
    assert scores.tolist() == [pytest.approx([s.item() for _, s in found]) for found in wanted]


def fixed(*probabilities, dtype=torch.float32):
    log_probs = torch.tensor(probabilities).log().to(dtype)
    return lambda token, state: (log_probs.expand(len(token), -1), state)


def starts(batch):
    return torch.ones(batch, dtype=torch.int64)


@pytest.mark.parametrize("seed", range(12))
def test_greedy_is_a_loop_over_one_sequence_and_a_beam_of_one(seed):
    problem = Problem(seed, vocabulary=4)
    wanted = [found[0][0] for found in problem.all_alone(7, 1)]
    assert problem.run(generate, max_length=7).tolist() == wanted
    assert problem.run(generate, max_length=7, temperature=2.0, top_k=1).tolist() == wanted
    assert problem.run(generate, max_length=7, temperature=1e-300).tolist() == wanted
    tokens, _ = problem.run(beam_search, max_length=7, beam=1, length_penalty=1.0)
    assert tokens[:, 0].tolist() == wanted


@pytest.mark.parametrize("length_penalty", [0.0, 0.7, 2.0, -1.0])
@pytest.mark.parametrize("seed", range(8))
def test_a_beam_that_holds_every_candidate_is_exact(seed, length_penalty):
    problem = Problem(seed, vocabulary=3, holes=seed >= 4)
    wanted = problem.all_alone(4, None, length_penalty)
    for beam in (max(1, *map(len, wanted)) if seed < 4 else 31, 10**12):
        options = {"max_length": 4, "beam": beam, "length_penalty": length_penalty}
        assert_found(problem.run(beam_search, **options), wanted)


@pytest.mark.parametrize("seed", range(32))
def test_a_narrow_beam_is_a_search_of_each_sequence_alone(seed):
    rng = random.Random(seed)
    problem = Problem(seed, vocabulary=rng.randint(2, 6), holes=rng.random() < 0.4)
    beam, max_length = rng.randint(2, 5), rng.randint(1, 9)
    penalty = rng.choice([0.0, 0.0, 0.6, 1.5, -0.5])
    result = problem.run(beam_search, max_length=max_length, beam=beam, length_penalty=penalty)
    assert_found(result, problem.all_alone(max_length, beam, penalty))


@pytest.mark.parametrize("seed", [2, 3, 6, 7])
def test_scores_have_the_gradients_of_the_hypotheses(seed):
    problem = Problem(seed, vocabulary=4, holes=seed > 4)
    _, scores = problem.run(beam_search, max_length=4, beam=3, length_penalty=0.5)
    wanted = sum(score for found in problem.all_alone(4, 3, 0.5) for _, score in found)
    inputs = [problem.output, problem.init["h"], problem.static[1].flat_values]
    assert_close(*(dict(enumerate(torch.autograd.grad(s, inputs))) for s in (scores.sum(), wanted)))


def test_impossible_hypotheses_are_not_returned():
    # After token 1 comes only eos, and after token 2 nothing.
    table = torch.tensor([[0.0, 0.5, 0.5], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]).log()
    first = torch.tensor([0, 2, 1])
    tokens, scores = beam_search(
        lambda token, _: (table[token], None), first, None, eos=EOS, max_length=5, beam=4
    )
    assert tokens.tolist() == [[[1, 0]], [], [[0]]]
    assert scores.exp().tolist() == [[0.5], [], [1.0]]


@pytest.mark.parametrize(
    ("temperature", "top_k", "wanted"),
    [
        (1.0, None, [1, 0, 4, 2, 3]),
        (0.5, None, [1, 0, 16, 4, 9]),
        (1.0, 2, [0, 0, 4, 0, 3]),
        (2.0, 3, [0, 0, 2, 2**0.5, 3**0.5]),
        (1e300, 99, [1, 0, 1, 1, 1]),
    ],
)
def test_samples_have_the_right_distribution(temperature, top_k, wanted):
    options = {"eos": None, "max_length": 2, "temperature": temperature, "top_k": top_k}
    pairs = generate(fixed(0.1, 0, 0.4, 0.2, 0.3), starts(20_000), None, **options).to_padded()
    found = (5 * pairs[:, 0] + pairs[:, 1]).bincount(minlength=25) / len(pairs)
    single = torch.tensor(wanted) / sum(wanted)
    joint = single.outer(single).flatten()
    assert ((found - joint).abs() <= 4.5 * (joint / len(pairs)).sqrt()).all()


def test_samples_follow_their_generator_or_else_the_global_seed():
    def sample(generator=None):
        options = {"eos": EOS, "max_length": 9, "temperature": 1.0, "generator": generator}
        return generate(fixed(0.2, 0.4, 0.4), starts(8), None, **options).tolist()

    before = torch.get_rng_state()
    once, again, other = (sample(torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert once == again != other
    assert torch.equal(torch.get_rng_state(), before)
    assert sample(torch.manual_seed(1)) == once
    torch.manual_seed(1)
    assert sample() == once != sample()


@pytest.mark.parametrize("beam", [None, 3])
def test_finished_sequences_leave_and_only_then_is_static_copied(beam):
    calls = []

    def ends_after_its_memory(token, count, memory):
        calls.append((memory.lengths.unique().tolist(), memory))
        assert (token != EOS).all()
        done = (count == memory.lengths).unsqueeze(1)
        probabilities = torch.where(done, torch.tensor([1, 0, 0]), torch.tensor([0, 0.6, 0.4]))
        return probabilities.log(), count + 1

    arguments = ends_after_its_memory, starts(3), torch.zeros(3)
    memory = ragged(2, lengths=[3, 9, 6])
    options = {"eos": EOS, "max_length": 50, "static": memory, "backend": "eager"}
    (generate if beam is None else partial(beam_search, beam=beam))(*arguments, **options)
    assert [running for running, _ in calls] == [[3, 6, 9]] * 4 + [[6, 9]] * 3 + [[9]] * 3
    copies = {memory.flat_values.data_ptr() for _, memory in calls}
    copies.remove(memory.flat_values.data_ptr())
    assert len(copies) == (2 if beam is None else 3)


def test_a_search_stops_when_nothing_better_can_come():
    calls = []

    def step(token, state):
        calls.append(len(token))
        return fixed(0.9, 0.1)(token, state)

    run = partial(beam_search, first=starts(1), init=None, eos=EOS, max_length=10**9, beam=3)
    assert run(fixed(0.9, 0.1))[0].tolist() == [[[0], [1, 0], [1, 1, 0]]]
    run(step, backend="eager")
    assert len(calls) == 3


def search(*args, **options):
    return beam_search(*args, **{"beam": 2, **options})[0]


both = pytest.mark.parametrize("decode", [generate, search])


@both
def test_a_step_may_work_in_place(decode):
    def step(token, state):
        token.zero_()
        return F.one_hot(state.add_(1), 4).float().log(), state

    first, init = starts(2), torch.tensor([0, 1])
    tokens = decode(step, first, init, eos=3, max_length=5)
    assert tokens.flat_values.tolist() == [1, 2, 3, 2, 3]
    assert first.tolist() == [1, 1] and init.tolist() == [0, 1]


def test_nothing_to_decode():
    step = fixed(0.5, 0.5)
    assert generate(step, starts(2), None, eos=EOS, max_length=0).tolist() == [[], []]
    assert generate(step, starts(0), None, eos=EOS, max_length=3).shape == (0, None)
    tokens, scores = beam_search(step, starts(0), None, eos=EOS, max_length=3, beam=2)
    assert (tokens.shape, scores.shape) == ((0, None, None), (0, None))
    assert tokens.dtype == torch.int64 and scores.dtype == torch.float32


def test_half_precision_is_summed_in_single():
    step = fixed(0.25, 0.75, dtype=torch.bfloat16)
    options = {"eos": None, "max_length": 400, "beam": 1, "backend": "eager"}
    _, scores = beam_search(step, starts(1).int(), None, **options)
    assert scores.tolist() == [[400 * step(starts(1), None)[0][0, 1].item()]]


GOOD = {"step": fixed(0.1, 0.9), "first": starts(2), "init": None, "eos": EOS, "max_length": 3}
BAD = [
    ({"step": 3}, TypeError, "step must be callable"),
    ({"first": 1}, TypeError, r"first is of type int.*torch\.full"),
    ({"first": torch.ones(2)}, TypeError, r"first is float32\[2\]"),
    ({"first": starts(2)[:, None]}, ValueError, r"first is int64\[2, 1\]"),
    ({"init": {"h": torch.ones(3, 4)}}, ValueError, r'init\["h"\] has 3 rows, but first has 2'),
    ({"init": (0.0,)}, TypeError, r"init\[0\] must be a tensor or a Ragged, not float"),
    ({"static": up.Ragged.from_list([[1]])}, ValueError, "static has 1 rows"),
    ({"static": torch.tensor(1)}, ValueError, "static has no axes"),
    ({"eos": -1}, ValueError, "eos must be at least 0, but is -1"),
    ({"eos": 2}, ValueError, "eos is 2, but the step scores only the tokens 0 to 1"),
    ({"max_length": -1}, ValueError, "max_length must be at least"),
    ({"max_length": 2.5}, TypeError, "max_length must be an integer, but is 2.5"),
    ({"step": lambda t, s: torch.ones(2, 2)}, TypeError, "this one returned Tensor"),
    ({"step": lambda t, s: (t, s)}, ValueError, r"is int64\[2\].*\[2, vocabulary\]"),
    ({"step": lambda t, s: (torch.ones(1, 2), s)}, ValueError, r"2 tokens is float32\[1, 2\]"),
    ({"step": lambda t, s: (torch.ones(2, 2), t)}, ValueError, "state should be None"),
    ({"step": fixed(0.5, math.nan)}, ValueError, "returned nan as a log-probability"),
    ({"step": fixed(0.5, math.inf)}, ValueError, "returned inf as a log-probability"),
    (
        {"step": lambda t, s: (torch.ones(2, 2), s[:1]), "init": torch.ones(2)},
        ValueError,
        "state has 1 rows, but the step's input has 2",
    ),
    (
        {"step": lambda t, s: (torch.ones(len(t), s[0]), s + 1), "init": starts(2), "eos": None}
        | {"backend": "eager"},
        ValueError,
        "1 log-probabilities a row at first, and 2 later",
    ),
]


@both
@pytest.mark.parametrize(("change", "error", "message"), BAD)
def test_bad_arguments_are_named(decode, change, error, message):
    with pytest.raises(error, match=message):
        decode(**GOOD | change)


@pytest.mark.parametrize(
    ("decode", "change", "error", "message"),
    [
        (generate, {"temperature": -1}, ValueError, "temperature must be at least 0"),
        (generate, {"temperature": "hot"}, TypeError, "temperature must be a number"),
        (generate, {"top_k": 0}, ValueError, "top_k must be at least 1"),
        (generate, {"generator": 7}, TypeError, "generator is 7"),
        (generate, {"step": fixed(0.0, 0.0)}, ValueError, "every token of sequence 0"),
        (search, {"beam": 0}, ValueError, "beam must be at least 1"),
        (search, {"beam": True}, TypeError, "beam must be an integer"),
        (search, {"max_length": 0}, ValueError, "max_length must be at least 1"),
        (search, {"length_penalty": math.nan}, ValueError, "length_penalty must be finite"),
    ],
)
def test_bad_options_are_named(decode, change, error, message):
    with pytest.raises(error, match=message):
        decode(**GOOD | change)


def test_examples_in_docstrings():
    failed, attempted = doctest.testmod(decoding)
    assert attempted and not failed
