"""A frozen step, against the step that it was made from."""

import copy
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from backends.harness import cell_and_inputs, threads
from benchmarks.cells import CELLS, LSTM
from reference import LENGTHS, first_tokens, map_leaves, named_tensors, one_at_a_time, ragged

# Relative to each tensor's largest value.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "int8": 5e-2}
each_precision = pytest.mark.parametrize("precision", TOLERANCES)


def assert_near(actual, expected, tolerance=1e-5):
    actual, expected = (named_tensors(result, "result") for result in (actual, expected))
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        bound = tolerance * float(wanted.detach().abs().max()) * wanted.is_floating_point()
        torch.testing.assert_close(actual[name], wanted, atol=bound, rtol=0)


def assert_backends_agree_at_each_step(frozen, xs, state):
    """Both start from one state: a last bit of difference in it could round to another integer."""
    for time in range(max(LENGTHS)):
        x = map_leaves(lambda leaf, time=time: leaf.to_padded()[:, time : time + 1], xs)
        result = up.scan(frozen, x, state)
        assert_near(result, up.scan(frozen, x, state, backend="torch"), 1e-4)
        state = result[1]


def frozen_lstm(precision="float32", lengths=LENGTHS):
    cell, xs, init = cell_and_inputs(LSTM, 13, 24, lengths)
    return cell, up.compile(cell, first_tokens(xs, init), init).freeze(precision), xs, init


@pytest.mark.parametrize("name", CELLS)
def test_every_cell_freezes_saves_and_loads_in_every_precision(name, tmp_path):
    cell, xs, init = cell_and_inputs(CELLS[name], 13, 24, LENGTHS)
    compiled, wanted = up.compile(cell, first_tokens(xs, init), init), one_at_a_time(cell, xs, init)
    for precision, tolerance in TOLERANCES.items():
        (frozen := compiled.freeze(precision)).save(tmp_path / "step")
        result = up.scan(up.load(tmp_path / "step"), xs, init)
        assert_near(result, up.scan(frozen, xs, init))
        if precision == "float32":
            assert_near(result, up.scan(frozen, xs, init, backend="torch"), 1e-4)
        assert_backends_agree_at_each_step(frozen, xs, init)
        if name == "lif_detach" and precision != "float32":  # any rounding may flip a spike
            assert (result[0].values != wanted[0].values).float().mean() < 0.01
        else:
            assert_near(result, wanted, tolerance)


def in_bfloat16(matrix):
    return matrix.bfloat16().double()


def in_int8(matrix):
    largest = matrix.abs().amax(1, keepdim=True)
    return (matrix * (127 / largest)).round().double() * largest / 127


@pytest.mark.parametrize(("precision", "rounded"), [("bfloat16", in_bfloat16), ("int8", in_int8)])
@pytest.mark.parametrize(("k", "n"), [(4, 4), (7, 33), (130, 70), (2100, 5)])
def test_a_narrow_product_is_that_of_its_rounded_operands(precision, rounded, k, n):
    weight, x = torch.randn(n, k), torch.randn(13, k) * torch.logspace(-6, 6, 13)[:, None]
    frozen = up.compile(lambda x, _: (F.linear(x, weight), None), x, None).freeze(precision)
    for rows in (1, 2, 13):
        wanted = rounded(x[:rows]) @ rounded(weight).T
        error = (frozen(x[:rows], None)[0] - wanted).abs().amax(1) / wanted.abs().amax(1)
        assert error.max() < 1e-5


@pytest.mark.parametrize("k", [4, 37, 2100])
def test_int8_products_of_the_largest_numbers_do_not_saturate(k):
    signs = torch.cat([torch.ones(1, k), -torch.ones(1, k), torch.randn(110, k).sign()])
    frozen = up.compile(lambda x, _: (F.linear(x, signs), None), signs, None).freeze("int8")
    torch.testing.assert_close(frozen(signs, None)[0], signs @ signs.T, rtol=1e-6, atol=0)


@each_precision
def test_frames_equal_a_scan_and_rows_ignore_their_neighbours(precision):
    _, frozen, xs, init = frozen_lstm(precision)
    assert_near(one_at_a_time(frozen, xs, init), up.scan(frozen, xs, init))
    x = first_tokens(xs, init).detach()
    before, x[1], x[2] = frozen(x, init)[0], torch.nan, 1e30
    after = frozen(x, init)[0]
    assert after[1].isnan().all() and torch.equal(after[3:], before[3:])


@pytest.mark.parametrize("backend", ["native", "torch", "eager"])
@each_precision
def test_every_backend_scans_a_frozen_step_in_either_direction(precision, backend):
    cell, frozen, xs, init = frozen_lstm(precision)
    for given, reverse in ((xs, True), (xs.to_padded(), False)):
        wanted = one_at_a_time(cell, given, init, reverse=reverse)
        result = up.scan(frozen, given, init, reverse=reverse, backend=backend)
        assert_near(result, wanted, TOLERANCES[precision])


@pytest.mark.parametrize("has_static", [False, True])
def test_chunks_of_one_shape_follow_their_values_and_direction(has_static):
    mix = nn.Linear(5, 5)

    def step(x, h, static=None):
        return h[:, :2], (mix(h) + x + (0 if static is None else mix(static))).tanh()

    static = torch.randn(3, 5) if has_static else None
    frozen = up.compile(step, *torch.ones(2, 3, 5), static).freeze()
    for reverse in (False, False, True, True, False):
        xs, options = torch.randn(4, 3, 5).transpose(0, 1), {"static": static, "reverse": reverse}
        wanted = one_at_a_time(step, xs, init := torch.randn(3, 5), **options)
        assert_near(up.scan(frozen, xs, init, **options), wanted)


def test_results_are_new_and_the_weights_its_own():
    cell, frozen, xs, init = frozen_lstm()
    wanted = cell(x := first_tokens(xs, init), init)
    for weight in cell.parameters():
        weight.data.zero_()
    for _ in range(2):  # the second frame takes the short way
        y, (h, c) = result = frozen(x, init)
        frozen(-x, init)
        assert_near(result, wanted)
        assert not y.requires_grad and len({t.data_ptr() for t in (y, h, c, *init)}) == 5


def test_a_frame_reads_any_layout_and_no_rows():
    cell, frozen, _, _ = frozen_lstm()
    x, state = torch.randn(13, 3).T, (torch.randn(24).expand(3, 24), torch.randn(3, 48)[:, ::2])
    for _ in range(2):
        assert_near(frozen(x, state), cell(x, state))
    assert frozen(x[:0], map_leaves(lambda t: t[:0], state))[0].shape == (0, 24)


@each_precision
def test_threads_may_share_it(precision):
    _, frozen, _, _ = frozen_lstm(precision)
    streams = [torch.randn(150, rows, 13) for rows in (1, 1, 5, 60)]

    def serve(frames):
        state = (torch.zeros(frames.shape[1], 24),) * 2
        for x in frames:
            _, state = frozen(x, state)
        return state

    with ThreadPoolExecutor(4) as pool:
        assert_near([*pool.map(serve, streams)], [*map(serve, streams)], 0)


@each_precision
def test_a_long_scan_is_shared_among_threads(precision):
    _, frozen, xs, init = frozen_lstm(precision, lengths=range(70))
    with threads(1):
        alone = up.scan(frozen, xs, init)
    with threads(3):
        assert_near(up.scan(frozen, xs, init), alone)


@each_precision
def test_it_attends_to_a_ragged_static_after_loading(precision, tmp_path):
    key, mix = nn.Linear(8, 8), nn.Linear(16, 8)

    def step(x, h, memory):
        weights = (key(memory) * (h + x).unsqueeze(1)).sum(2, keepdim=True).softmax(1)
        h = mix(torch.cat([h, (weights * memory).sum(1) + memory.mean(1)], 1)).tanh()
        return h, h

    xs, memory = (ragged(8, lengths=n, dtype=torch.float32) for n in ([3, 0, 5], [2, 4, 7]))
    init = torch.randn(3, 8)
    up.compile(step, init, init, memory).freeze(precision).save(tmp_path / "step")
    loaded, tolerance = up.load(tmp_path / "step"), TOLERANCES[precision]
    wanted = one_at_a_time(step, xs, init, static=memory)
    assert_near(up.scan(loaded, xs, init, static=memory), wanted, tolerance)
    assert_near(loaded(init, init, memory), step(init, init, memory), tolerance)


def test_noise_follows_the_seed_after_loading(tmp_path):
    ones = torch.ones(200, 50)
    up.compile(lambda x, _: (F.dropout(x, 0.25), None), ones, None).freeze().save(tmp_path / "step")
    loaded, draws = up.load(tmp_path / "step"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(loaded(ones, None)[0])
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert (draws[0] == 0).float().mean() == pytest.approx(0.25, abs=0.02)


def test_a_loaded_step_matches_by_key_and_returns_the_callers_containers(tmp_path):
    def step(x, state):
        return x - state["a"], {"a": state["a"] + 1, "b": (state["b"][1], state["b"][0])}

    pair, (x, a, b, c) = namedtuple("Pair", "left right"), torch.randn(4, 2, 3)
    up.compile(step, x, {"a": a, "b": (b, c)}).freeze().save(tmp_path / "step")
    loaded = up.load(tmp_path / "step")
    for _ in range(2):
        _, state = result = loaded(x, {"b": pair(b, c), "a": a})
        assert_near(result, (x - a, {"a": a + 1, "b": (c, b)}))
        assert [*state] == ["b", "a"] and type(state["b"]) is pair


def test_it_can_be_pickled_and_copied():
    _, frozen, xs, init = frozen_lstm("int8")
    for other in (pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen)):
        assert_near(up.scan(other, xs, init), up.scan(frozen, xs, init))


def test_faults_in_a_frame_are_errors_and_leave_it_usable():
    table, eye = torch.randn(5, 3), torch.eye(2)[None]
    frozen = up.compile(lambda i, m: (table[i], m.inverse()), torch.tensor([0]), eye).freeze()
    for _ in range(2):
        with pytest.raises(IndexError, match="5"):
            frozen(torch.tensor([5]), eye)
        with pytest.raises(ValueError, match="cannot factorise or invert"):
            frozen(torch.tensor([0]), 0 * eye)
        assert_near(frozen(torch.tensor([4]), 2 * eye), (table[4:], eye / 2))


@pytest.mark.parametrize(
    ("x", "state", "error", "message"),
    [
        (torch.ones(2, 12), None, ValueError, r"x is float32\[batch, 12\].*\[batch, 13\]"),
        (torch.ones(2, 13).double(), None, ValueError, "x is float64"),
        (torch.ones(3, 13), None, ValueError, "a row for each sequence"),
        (torch.ones(2, 13).to_sparse(), None, TypeError, "plain dense tensors"),
        (torch.ones(2, 13).numpy(), None, TypeError, "ndarray"),
        (torch.ones(2, 13), torch.ones(2, 24), ValueError, "state"),
    ],
)
def test_other_arguments_are_named_even_after_a_good_frame(x, state, error, message):
    cell, frozen, _, _ = frozen_lstm()
    frozen(torch.ones(2, 13), good := cell.init_state(2, torch.float32))
    with pytest.raises(error, match=message):
        frozen(x, good if state is None else state)


def test_what_cannot_be_frozen_says_why():
    x = torch.ones(1, 4)
    with pytest.raises(ValueError, match="float32, bfloat16, int8, but is 'int4'"):
        up.compile(lambda x, h: (h, x + h), x, x).freeze("int4")
    with pytest.raises(up.CompileError, match=r"cannot be frozen.*uint16"):
        up.compile(lambda x, h: (x, h), x.to(torch.uint16), x, backend="torch").freeze()


@each_precision
def test_check_tells_what_a_precision_costs(precision):
    cell, frozen, xs, init = frozen_lstm(precision)
    up.check(frozen, xs, init, against=cell)
    with pytest.raises(AssertionError, match="ys differs"):
        up.check(frozen, xs, init, against=cell, tolerance=TOLERANCES[precision] / 1e4)
    with pytest.raises(AssertionError, match="ys differs"):
        up.check(frozen, xs, init, against=LSTM(13, 24))
    with pytest.raises(TypeError, match="against=step"):
        up.check(frozen, xs, init)
