"""Arguments and results that a loop holds in another form: complex, half, dataclasses, ragged."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import unpadded as up
from reference import assert_matches_reference, one_at_a_time, ragged, randn

LENGTHS = [3, 0, 5]


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(3, 3, dtype=torch.complex128) / 3)

    def forward(self, x, h):
        h = h @ self.mix + x
        return h.conj() * h[:, :1], h


def complex_case():
    xs = ragged(3, lengths=LENGTHS, dtype=torch.complex128)
    return Rotation(), xs, randn(3, 3, dtype=torch.complex128)


def derivatives(results, sources, order):
    loss = sum((getattr(t, "flat_values", t).abs() ** 2).sum() for t in results)
    for _ in range(order):
        gradients = torch.autograd.grad(loss, sources, create_graph=order > 1)
        loss = sum((g.abs() ** 2).sum() for g in gradients)
    return gradients


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_complex_arguments_weights_and_results(order):
    cell, xs, init = complex_case()
    got, want = up.scan(cell, xs, init, backend="native"), one_at_a_time(cell, xs, init)
    assert_close((got[0].values, got[1]), (want[0].values, want[1]))
    sources = [xs.values, init, cell.mix]
    assert_close(derivatives(got, sources, order), derivatives(want, sources, order))
    up.check(cell, xs, init, backend="native")


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.half, marks=pytest.mark.slow)]
)
def test_half_precision_is_computed_in_float32(dtype):
    cell, xs = nn.RNNCell(3, 4).to(dtype), ragged(3, lengths=[40, 0, 9], dtype=dtype)
    wide, init = copy.deepcopy(cell).float(), torch.zeros(3, 4, dtype=dtype)
    ys, final = up.scan(lambda x, h: (h, h + cell(x, h)), xs, init, backend="native")
    want = one_at_a_time(lambda x, h: (h, h + wide(x, h)), xs.float(), init.float())
    assert_close((ys.values, final), (want[0].values.to(dtype), want[1].to(dtype)))
    (gradient,) = torch.autograd.grad(final.sum(), cell.weight_ih)
    assert_close(gradient, torch.autograd.grad(want[1].sum(), wide.weight_ih)[0].to(dtype))


def test_a_cast_that_the_step_asks_for_still_rounds():
    special = torch.tensor(
        [0, 65519, 65520, 1e38, 3.4e38, 2049, 257, 259, 3e-8, torch.inf, torch.nan]
    )
    x = torch.cat([special, -special, torch.randn(200) * 10 ** torch.randn(200).mul(3)])
    ys, _ = up.scan(
        lambda x, h: ((x.half().float(), x.bfloat16().float()), h), x[None], None, backend="native"
    )
    want = x[None].half().float(), x[None].bfloat16().float()
    assert_close(ys, want, rtol=0, atol=0, equal_nan=True)


@dataclasses.dataclass(frozen=True, slots=True)
class Moments:
    total: torch.Tensor
    count: torch.Tensor
    unused: None = None


@dataclasses.dataclass
class Doubled:
    value: torch.Tensor

    def __post_init__(self):
        self.value = 2 * self.value
        self.half = self.value / 2


def averages(x, moments):
    assert isinstance(moments, Moments)
    moments = dataclasses.replace(moments, total=moments.total + x, count=moments.count + 1)
    return Doubled(moments.total / moments.count), moments


def test_dataclasses_come_back_as_themselves(tmp_path):
    xs, init = torch.randn(2, 4, 3), Moments(torch.zeros(2, 3), torch.zeros(2, 1))
    compiled = up.compile(averages, xs[:, 0], init)
    compiled.freeze().save(tmp_path / "a.step")
    for step in (averages, compiled, up.load(tmp_path / "a.step")):
        ys, final = up.scan(step, xs, init, backend="native")
        assert type(final) is Moments and (type(ys) is Doubled or isinstance(step, up.FrozenStep))
        assert_close((final.total, ys.half[:, -1]), (xs.sum(1), xs.mean(1)))
        assert_close(ys.value, 2 * ys.half)


def test_an_error_names_the_field():
    init = Moments(torch.zeros(2, 3), torch.zeros(2, 1))
    with pytest.raises(ValueError, match=r"state\.count enters the step as float32\[batch, 1\]"):
        up.scan(lambda x, m: (None, Moments(x, x)), torch.ones(2, 1, 3), init)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float16])
def test_frozen_and_loaded_steps_keep_their_dtypes(dtype, tmp_path):
    weight, xs = torch.randn(4, 4, dtype=dtype) / 4, torch.randn(2, 3, 4, dtype=dtype)

    def step(x, h):
        return h, h @ weight + x

    frozen = up.compile(step, xs[:, 0], xs[:, 0]).freeze()
    frozen.save(tmp_path / "a.step")
    close = {"atol": 4 * torch.finfo(dtype).eps * 4, "rtol": 0}
    for each in (frozen, frozen, up.load(tmp_path / "a.step")):
        assert_close(up.scan(each, xs, xs[:, 0]), one_at_a_time(step, xs, xs[:, 0]), **close)
        assert_close(each(xs[:, 0], xs[:, 1]), step(xs[:, 0], xs[:, 1]), **close)


class Scanning(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, dtype=dtype) / 4)

    def step(self, x, moments):
        total = moments.total @ self.weight + x
        return total, Moments(total, moments.count + 1)

    def forward(self, xs):
        ys, final = up.scan(self.step, xs, Moments(xs[:, 0], xs[:, 1]))
        return ys, final.total


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.complex64, torch.bfloat16])
@pytest.mark.parametrize("road", ["export", "compile"])
def test_graphs_give_what_scan_does(dtype, road):
    model, xs = Scanning(dtype), torch.randn(2, 3, 4, dtype=dtype)
    if road == "export":
        graph = torch.export.export(model, (xs,)).module()
    else:
        graph = torch.compile(model, fullgraph=True, backend="aot_eager")
    got, want = graph(xs), model(xs)
    assert_close(got, want)
    assert_close(derivatives(got, [*graph.parameters()], 1), derivatives(want, [model.weight], 1))


def covers(query, state, memory):
    h, coverage = state
    weights = ((memory * (query + h).unsqueeze(1)).sum(2) - coverage).softmax(1)
    return weights, ((weights.unsqueeze(2) * memory).sum(1), coverage + weights)


def attention_case(lengths):
    memory = ragged(2, lengths=lengths)
    init = randn(3, 2), up.Ragged.from_lengths(randn(sum(lengths)), lengths)
    return ragged(2, lengths=LENGTHS), init, memory


@pytest.mark.parametrize(
    ("backend", "lengths", "options"),
    [
        ("native", [3, 6, 1], {}),
        pytest.param("native", [32, 2, 0], {"reverse": True}, marks=pytest.mark.slow),
        pytest.param("torch", [2, 1, 33], {}, marks=pytest.mark.slow),
        pytest.param("native", [3, 6, 1], {"checkpoint": 2}, marks=pytest.mark.slow),
    ],
)
def test_attention_weights_and_coverage(backend, lengths, options):
    xs, init, memory = attention_case(lengths)

    def eager(*args, checkpoint=None, **options):
        return up.scan(*args, backend="eager", **options)

    assert_matches_reference(
        covers, xs, init, static=memory, backend=backend, reference=eager, **options
    )


@pytest.mark.slow
def test_second_derivative_through_coverage():
    xs, init, memory = attention_case([3, 6, 1])
    runs = (up.scan(covers, xs, init, static=memory, backend=name) for name in ("native", "eager"))
    sources = [xs.values, init[1].values, memory.values]
    assert_close(*(derivatives((ys, *final), sources, 2) for ys, final in runs))


def test_compiled_step_returns_weights_for_any_length_and_refuses_to_be_frozen():
    def attends(query, state, memory):
        weights = (memory * query.unsqueeze(1)).sum(2).softmax(1)
        return (weights, weights > 0.2), state

    compiled = up.compile(attends, randn(1, 2), None, ragged(2, lengths=[2]), backend="torch")
    query, memory = randn(2, 2), ragged(2, lengths=[40, 3])
    got, want = (step(query, None, memory)[0] for step in (compiled, attends))
    assert_close(*([(y.values, y.offsets) for y in ys] for ys in (got, want)))
    with pytest.raises(up.CompileError, match=r"cannot be frozen.*along a ragged static"):
        compiled.freeze()


def test_ragged_state_that_cannot_be_padded_is_refused():
    xs, (_, coverage), memory = attention_case([3, 6, 1])
    with pytest.raises(up.CompileError, match="lies along no static"):
        up.scan(lambda x, s: (x, s), xs, coverage, backend="native")
    xs, init, memory = attention_case([3, 6, 4097])
    with pytest.raises(up.CompileError, match=r"8,192 numbers.*limit is 4,096"):
        up.scan(covers, xs, init, static=memory, backend="native")


@pytest.mark.slow
def test_native_search_carries_coverage():
    table = torch.randn(5, 2, dtype=torch.float64)

    def decoder(token, state, memory):
        _, state = covers(table[token], state, memory)
        return (state[0] @ table.T).log_softmax(1), state

    _, init, memory = attention_case([3, 6, 1])
    call = (decoder, torch.tensor([1, 2, 3]), init)
    options = {"static": memory, "eos": 0, "max_length": 6}
    with torch.no_grad():
        got, want = (
            (
                up.beam_search(*call, beam=2, backend=name, **options)[1].values,
                up.generate(*call, return_state=True, backend=name, **options)[-1][1].values,
            )
            for name in ("native", "eager")
        )
    assert_close(got, want)
