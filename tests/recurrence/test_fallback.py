"""A step that cannot be compiled is refused by a named backend, and run eagerly by "auto"."""

import inspect
import random
import re
import types
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from reference import COMPILED, LENGTHS, assert_matches_reference, ragged, randn
from unpadded.steps import compiled

BATCH = len(LENGTHS)
eager = partial(up.scan, backend="eager")


@torch.library.custom_op("unpadded_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 0.5)


opaque.register_autograd(lambda _, grad: grad * 0.5)


def branches_on_a_value(x, h):
    if h.sum() > 0:  # the cause
        h = -h
    return h, h + x


def calls_item(x, h):
    scale = h.abs().max().item()  # the cause
    return h, h / scale + x


def calls_tolist(x, h):
    first = h.tolist()[0][0]  # the cause
    return h, h.tanh() * first + x


def calls_numpy(x, h):
    array = h.detach().numpy()  # the cause
    return h, torch.from_numpy(array.clip(-1, 1)) + x


def selects_by_mask(x, h):
    positive = h[h > 0]  # the cause
    return h, h.tanh() + x * positive.sum().tanh()


def calls_an_unknown_op(x, h):
    h = opaque(h + x)  # the cause
    return h, h


def centres_the_batch(x, h):
    return h, h - h.mean(0) + x


def sums_everything(x, h):
    return h, h / h.abs().sum() + x


def normalises_the_batch(x, h):
    return h, F.batch_norm(torch.stack([h, x], 2), None, None, training=True)[..., 0]


def reverses_the_rows(x, h):
    return h, h.flip(0).tanh() + x


def attends_across_rows(x, h):
    return h, (h @ h.t()).softmax(1) @ x


def reads_the_first_row(x, h):
    return h, h.tanh() + x[:1]


def divides_by_the_batch_size(x, h):
    return h, h / len(x) + x


def numbers_the_rows(x, h):
    return h, h.tanh() + x * torch.arange(x.shape[0])[:, None]


def rolls_three_rows(x, h):
    return h, h.roll(3, 0).tanh() + x


def damps_larger_batches(x, h):
    return h, (h if len(x) < 5 else h / 2) + x


def damps_very_large_batches(x, h):
    return h, (h if len(x) < 500 else h / 2) + x


def detaches_larger_batches(x, h):
    return h, (h if len(x) < 5 else h.detach()).tanh() + x


def drops_nothing_but_in_larger_batches(x, h):
    return h, h.tanh() + (x if len(x) < 500 else F.dropout(x))


def clears_later_rows(x, h):
    h[4:] = 0
    return h, h.tanh() + x


WITH_A_LINE = (branches_on_a_value, calls_item, calls_tolist, calls_numpy)
UNCOMPILABLE = (
    *WITH_A_LINE,
    selects_by_mask,
    centres_the_batch,
    sums_everything,
    normalises_the_batch,
    reverses_the_rows,
    attends_across_rows,
    reads_the_first_row,
    divides_by_the_batch_size,
    numbers_the_rows,
    rolls_three_rows,
    damps_larger_batches,
    damps_very_large_batches,
    detaches_larger_batches,
    drops_nothing_but_in_larger_batches,
    clears_later_rows,
)


def unseen(step):
    """A copy with code of its own, so that no other test has had its one warning."""
    code = step.__code__.replace(co_name=f"{step.__name__}_again")
    return types.FunctionType(code, step.__globals__)


def assert_names_the_cause(message, step):
    lines, first = inspect.getsourcelines(step)
    (at,) = (at for at, line in enumerate(lines) if line.endswith("# the cause\n"))
    assert f"{Path(__file__).name}:{first + at}" in message
    assert lines[at].partition("#")[0].strip() in message


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("step", UNCOMPILABLE)
def test_named_backend_refuses_and_offers_a_way_out(step, backend):
    for _ in range(2):
        with pytest.raises(up.CompileError, match="eager") as caught:
            up.scan(step, ragged(3), randn(BATCH, 3), backend=backend)
        if step in WITH_A_LINE:
            assert_names_the_cause(str(caught.value), step)


def test_native_backend_names_an_op_that_it_does_not_know():
    with pytest.raises(up.CompileError, match="opaque") as caught:
        up.scan(calls_an_unknown_op, ragged(3), randn(BATCH, 3), backend="native")
    assert_names_the_cause(str(caught.value), calls_an_unknown_op)


@pytest.mark.parametrize("step", [*UNCOMPILABLE, calls_an_unknown_op])
def test_auto_warns_once_and_gives_the_eager_answer(step):
    fresh = unseen(step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in (LENGTHS, LENGTHS, [2, 4]):
            xs, init = ragged(3, lengths=lengths), randn(len(lengths), 3)
            assert_matches_reference(fresh, xs, init, backend="auto", reference=eager)
    assert [warning.category for warning in caught] == [up.FallbackWarning]
    assert caught[0].filename == inspect.getsourcefile(assert_matches_reference)
    assert "backend=" in str(caught[0].message)
    if step in WITH_A_LINE:
        assert_names_the_cause(str(caught[0].message), step)


def test_mixing_rows_is_found_even_if_the_first_batch_has_one_row():
    with pytest.raises(up.CompileError):
        up.scan(unseen(centres_the_batch), ragged(3, lengths=[4]), randn(1, 3), backend="native")


def test_a_test_for_the_size_of_this_very_batch_is_found():
    def step(x, h):
        return h, (h / 2 if len(x) == 12 else h) + x

    with pytest.raises(up.CompileError, match="number of rows"):
        up.scan(step, ragged(3, lengths=[2] * 12 + [0]), randn(13, 3), backend="native")


def test_step_that_takes_only_so_many_rows_compiles_for_those_and_raises_for_more():
    def step(x, h):
        if len(x) > 8:
            raise ValueError("too many rows")
        return h, h.tanh() + x

    assert_matches_reference(step, ragged(3, lengths=[2] * 8), randn(8, 3), backend="native")
    with pytest.raises(ValueError, match="too many rows"):
        up.scan(step, ragged(4, lengths=[2] * 9), randn(9, 4), backend="native")


def test_trying_larger_batches_writes_to_no_tensor_of_the_users():
    count = torch.zeros(())

    def step(x, h):
        return h, h + x + (count.add_(1) if len(x) > 100 else count)

    with pytest.raises(up.CompileError):
        up.scan(step, ragged(3), randn(BATCH, 3), backend="native")
    assert count == 0


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize(
    "function", [torch.linalg.inv, torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a)]
)
def test_singular_matrix_in_a_row_raises_as_torch_does(function, backend):
    def step(x, h):
        return None, h + function(x)

    xs = torch.eye(2).repeat(2, 3, 1, 1)
    assert up.scan(step, xs, torch.zeros(2, 2, 2), backend=backend)[1].equal(xs.sum(1))
    xs[1, 2] = 0
    with pytest.raises(torch.linalg.LinAlgError):
        up.scan(step, xs, torch.zeros(2, 2, 2), backend=backend)


def test_infinite_results_of_a_good_matrix_do_not_run_the_step_again(monkeypatch):
    def step(x, h):
        return torch.linalg.inv(x).log(), h

    monkeypatch.delattr(compiled, "run_eagerly")
    ys, _ = up.scan(step, torch.ones(2, 3, 1, 1) * torch.inf, None, backend="native")
    assert ys.isneginf().all()


def test_looking_for_torchs_error_leaves_no_side_effects():
    log = []

    def step(x, h):
        log.append(None)
        return torch.linalg.inv(x), h

    xs = torch.full((2, 3, 1, 1), torch.nan)
    up.scan(step, xs, None, backend="native")
    recorded = len(log)
    assert up.scan(step, xs, None, backend="native")[0].isnan().all()
    assert len(log) == recorded


def pooled_over_like_tokens(width):
    """A step whose maximum is a tie, which a product's rounding breaks on some processors."""
    weight = randn(width, width, dtype=torch.float32)

    def step(x, h, source):
        return h, (h + x + (source @ weight).amax(1)).tanh()

    source = up.Ragged.from_lengths(torch.randn(1, width).repeat(2, 1).requires_grad_(), [2])
    return step, torch.randn(1, 4, width), torch.zeros(1, width), source


@pytest.mark.parametrize("width", [5, 9, 11, 17])
def test_a_tie_that_rounding_breaks_is_not_taken_for_a_use_of_the_rows(width):
    step, xs, init, source = pooled_over_like_tokens(width)
    finals = [up.scan(step, xs, init, static=source, backend=b)[1] for b in ("torch", "eager")]
    # The two tokens share their gradient in any proportion.
    ours, theirs = (torch.autograd.grad(final.sum(), source.values)[0].sum(0) for final in finals)
    torch.testing.assert_close((finals[0], ours), (finals[1], theirs))


def test_a_tie_does_not_hide_a_use_of_the_rows():
    step, xs, init, source = pooled_over_like_tokens(9)

    def counting(x, h, source):
        return step(x.sin() if len(x) == 1 else x.cos(), h, source)

    with pytest.raises(up.CompileError, match="number of rows"):
        up.scan(counting, xs, init, static=source, backend="torch")


def test_a_threshold_that_rounding_decides_is_not_taken_for_a_use_of_the_rows():
    weight = torch.randint(-1, 2, (256, 256)) * 0.1
    xs = torch.randint(2, (40, 2, 256)).float()
    report = up.explain(lambda x, h: ((F.linear(x, weight) > 0).float(), h), xs, None)
    assert report.backend == "native"


def test_an_ill_conditioned_solve_is_not_taken_for_a_use_of_the_rows():
    def step(x, h):
        return torch.linalg.solve(x[:, :, None] * x[:, None] + 1e-5 * torch.eye(4), x), h

    assert up.explain(step, torch.randn(8, 2, 4), None).backend == "native"


def test_large_rows_are_not_tried_in_large_batches(capsys):
    table = torch.randn(600, 1000)

    def step(x, h):
        print(len(x))
        return table.repeat(len(x), 1, 1)[torch.arange(len(x)), x], h

    up.scan(step, torch.tensor([[1], [2]]), None, backend="torch")
    assert max(map(int, capsys.readouterr().out.split())) == 4


def test_eager_step_sees_the_running_sequences_longest_first():
    seen = []

    def step(x, h):
        seen.append(x.tolist())
        return None, h

    eager(step, up.Ragged.from_list([[1], [2, 3], [], [4, 5, 6], [7, 8]]), torch.zeros(5))
    assert seen == [[4, 2, 7, 1], [5, 3, 8], [6]]


class CountsItsSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, h):
        self.count.add_(1)  # the cause
        return h, h.tanh() + x + self.count


@pytest.mark.parametrize("backend", COMPILED)
def test_write_to_an_outside_tensor_is_refused_and_not_made(backend):
    cell = CountsItsSteps()
    with pytest.raises(up.CompileError) as caught:
        up.scan(cell, ragged(3), randn(BATCH, 3), backend=backend)
    assert_names_the_cause(str(caught.value), CountsItsSteps.forward)
    assert cell.count == 0


def test_auto_writes_to_an_outside_tensor_once_for_each_step():
    cell, xs, init = CountsItsSteps(), ragged(4), randn(BATCH, 4)
    with pytest.warns(up.FallbackWarning):
        ys, _ = up.scan(cell, xs, init)
    assert cell.count == max(LENGTHS)
    assert torch.equal(ys.values, eager(CountsItsSteps(), xs, init)[0].values)


def test_explain_names_what_blocked_the_compiler():
    report = up.explain(calls_item, ragged(3), randn(BATCH, 3))
    assert report.backend == "eager"
    assert_names_the_cause(str(report), calls_item)


def test_explain_shows_where_the_work_of_a_compiled_step_goes():
    cell = nn.RNNCell(3, 5, dtype=torch.float64)
    report = up.explain(lambda x, h: (h.softmax(1), cell(x, h)), ragged(3), randn(BATCH, 5))
    assert report.backend == "native"
    assert re.search("(?is)before the loop.*in the loop.*after the loop", str(report))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.outputs, self.mask = 0, [], None

    def counts(self, x, h):
        self.count += 1
        return h, h.tanh() + x / self.count

    def looks_back(self, x, h):
        self.outputs.append(h + x)
        return h, self.outputs[-2:][0].tanh()

    def keeps_a_mask(self, x, h):
        if self.mask is None:
            self.mask = torch.rand_like(h)
        return h, h * self.mask + x


@pytest.mark.parametrize("name", ["counts", "looks_back", "keeps_a_mask"])
def test_failed_recording_leaves_no_trace_in_the_steps_python_state(name):
    def run(scan):
        torch.manual_seed(1)
        return scan(getattr(Remembers(), name), xs, init)

    xs, init = randn(5, 4, 3), randn(5, 3)
    with pytest.warns(up.FallbackWarning):
        actual = run(up.scan)
    torch.testing.assert_close(actual, run(eager))


def test_failed_recording_leaves_no_trace_in_a_closure():
    def step(x, h):
        nonlocal count
        count += 1
        return h, h + x / count

    count = 0
    with pytest.warns(up.FallbackWarning):
        _, final = up.scan(step, torch.ones(1, 2), torch.zeros(1))
    assert (count, final) == (2, 1.5)


@pytest.mark.parametrize("source", [random, random.Random(0), np.random, np.random.default_rng(0)])
def test_branch_on_pythons_random_numbers_is_refused_however_rarely_it_is_taken(source):
    def step(x, h):
        return h, (x if source.random() < 1e-9 else h + x)

    with pytest.raises(up.CompileError, match="random numbers"):
        up.scan(step, ragged(3), randn(BATCH, 3), backend="native")


def jittered_cholesky(x, weight):
    try:
        return torch.linalg.cholesky(x.diag_embed()).sum(1)
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky((x.abs() + 1).diag_embed()).sum(1)


def is_positive(x, weight):
    try:
        torch.linalg.cholesky(x.diag_embed())
    except RuntimeError:
        return -x
    return x


def inverse_of_a_weight(x, weight):
    try:
        return x @ torch.linalg.inv(weight.diag())
    except torch.linalg.LinAlgError:
        return 2 * x


def look_up(x, weight):
    try:
        return weight[(3 - 3 * x).long()]
    except IndexError:
        return x


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
@pytest.mark.parametrize("is_bad_at_first", [False, True])
@pytest.mark.parametrize("attempt", [jittered_cholesky, is_positive, inverse_of_a_weight, look_up])
def test_step_may_catch_an_error_of_torchs(attempt, is_bad_at_first):
    def run(is_bad):
        xs, weight = randn(1, 3, 2).detach().fill_(1), randn(2).detach().fill_(1 - is_bad)
        xs[0, 0 if is_bad_at_first else 1, 0] -= float(is_bad)
        step = partial(lambda f, w, x, h: (h, h + f(x, w)), attempt, weight.requires_grad_())
        assert_matches_reference(step, xs.requires_grad_(), randn(1, 2), backend="auto")
        return up.explain(step, xs, randn(1, 2)).backend

    assert [run(is_bad) for is_bad in (is_bad_at_first, True, False)][-1] == "native"


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_step_compiles_under_anomaly_mode():
    with torch.autograd.detect_anomaly():
        step = unseen(lambda x, h: (h, (h + x).tanh()))
        assert_matches_reference(step, ragged(3), randn(BATCH, 3), backend="native")


def test_failure_ends_with_its_cause():
    def step(x, h):
        warnings.warn("deprecated", DeprecationWarning, stacklevel=1)
        return h, h + x

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(DeprecationWarning):
            up.scan(step, ragged(3), randn(BATCH, 3))
        warnings.simplefilter("ignore")
        assert up.explain(step, ragged(3), randn(BATCH, 3)).backend == "native"


def test_batch_norm_of_made_up_rows_leaves_the_running_statistics_alone():
    mean, variance = torch.zeros(3).double(), torch.ones(3).double()

    def step(x, h):
        return h, F.batch_norm(torch.stack([h, x], 2), mean, variance, training=True)[..., 0]

    assert up.explain(step, ragged(3), randn(BATCH, 3)).backend == "eager"
    assert not mean.any()
