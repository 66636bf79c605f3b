"""The Triton kernels' results: in Triton's interpreter, and on a GPU where there is one."""

import copy
import importlib.util
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from benchmarks.cells import CELLS
from reference import assert_close, map_leaves, named_tensors, one_at_a_time, ragged, randn
from unpadded.backends.triton import jit

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

# Two programs, of which the second has empty sequences and rows to spare.
LENGTHS = (2, 0, 4, 1, 3, 4, 2, 1, 1, 0, 2)
SHORT = (2, 0, 3)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def device(request, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if request.param == "cpu" else "0")
    return request.param


@pytest.fixture(params=["auto", "stepwise"])
def form(request, monkeypatch):
    monkeypatch.setenv("UNPADDED_TRITON_FORM", request.param)


class Step(nn.Module):
    """A function of `(x, state, *weights)` as a module, so that it can move to a device."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(0.3 * randn(*shape) for shape in shapes)

    def forward(self, *arguments):
        return self.function(*arguments, *self.weights)


def assert_matches_the_loop(device, cell, xs, init, static=None, reverse=False):
    """The reference always runs on the CPU."""
    arguments = {"xs": xs, "init": init, "static": static}
    found = outcome(partial(up.scan, backend="triton"), device, cell, arguments, reverse)
    assert_close(found, outcome(one_at_a_time, "cpu", cell, arguments, reverse))


def outcome(scan, device, cell, arguments, reverse):
    def moved(leaf):
        if isinstance(leaf, up.Ragged):
            return up.Ragged.from_lengths(moved(leaf.values), leaf.lengths.tolist())
        return leaf.detach().to(device).requires_grad_(leaf.is_floating_point())

    cell, arguments = copy.deepcopy(cell).to(device), map_leaves(moved, arguments)
    outputs = named_tensors(scan(cell, **arguments, reverse=reverse), "result")
    inputs = named_tensors(arguments, "gradient") | dict(cell.named_parameters())
    inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    generator = torch.Generator().manual_seed(1)
    seeds = [(t, torch.randn(t.shape, generator=generator).to(device)) for t in outputs.values()]
    loss = sum((t * seed).sum() for t, seed in seeds if t.requires_grad)
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    return map_leaves(torch.Tensor.cpu, outputs | dict(zip(inputs, gradients, strict=True)))


def zoo_case(name, hidden, lengths, dtype):
    cell = CELLS[name](13, hidden).to(dtype)
    tokens = cell.make_inputs(sum(lengths), dtype, torch.default_generator)
    xs = map_leaves(lambda x: up.Ragged.from_lengths(x, lengths), tokens)
    init = map_leaves(lambda t: t + 0.1 * torch.rand_like(t), cell.init_state(len(lengths), dtype))
    return cell, xs, init


@pytest.mark.parametrize("name", ["lstm", "gru", "layernorm_lstm"])
@pytest.mark.parametrize(
    ("hidden", "dtype", "reverse"), [(20, torch.float64, False), (32, torch.float32, True)]
)
def test_gated_cell_matches_the_loop(name, hidden, dtype, reverse, device):
    assert_matches_the_loop(device, *zoo_case(name, hidden, LENGTHS, dtype), reverse=reverse)


@pytest.mark.parametrize("name", CELLS)
def test_zoo_cell_matches_the_loop(name, device, form):
    assert_matches_the_loop(device, *zoo_case(name, 24, SHORT, torch.float64))


@pytest.mark.parametrize("name", ["lstm", "gru", "layernorm_lstm"])
@pytest.mark.parametrize("hidden", [100, 128, 256])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_A_GPU)], indirect=True)
def test_batch_of_a_real_size_matches_the_loop(name, hidden, device, form):
    lengths = torch.randint(40, (150,)).tolist()
    assert_matches_the_loop(device, *zoo_case(name, hidden, lengths, torch.float32))


def fed_back(x, h, table):
    return table[h.argmax(1)] + x * h


def scattered(x, h):
    index = (x > 0).long() + 2 * (h > 0).long()
    return h.scatter_add(1, index, x * h).tanh() + h.gather(1, index)


def extremes(x, h):
    wide = (x * h).view(-1, 3, 4)
    return (wide.amax(1, True) - wide.amin(2, True) + wide.prod(2, True)).flatten(1).tanh()


def bilinear(x, h):
    return (h.view(-1, 3, 4) @ (x * h).view(-1, 4, 3)).flatten(1).tanh().repeat(1, 2)[:, :12]


def grouped(x, h, weight):
    rows = (x * h).repeat(1, 9).view(-1, 3, 2, 18)
    return torch.einsum("bgmk,gkn->bgmn", rows, weight).flatten(1)[:, ::5].tanh()


# name: (the next state, and the shapes of its weights)
UPDATES = {
    "uneven concat": (lambda x, h: torch.cat([h[:, 7:], x[:, :2], h[:, :5].sin()], 1),),
    "flip and transpose": (lambda x, h: (x + h).view(-1, 3, 4).mT.flatten(1)[:, 1:].flip(1)
                           .repeat(1, 2)[:, :12],),
    "embedding of the state": (fed_back, (12, 12)),
    "scatter and gather": (scattered,),
    "extremes and product": (extremes,),
    "product of two states": (bilinear,),
    "product with a weight for each group": (grouped, (3, 18, 10)),
    "product with a narrow weight": (lambda x, h, w: x * (h @ w).repeat(1, 4), (12, 3)),
    "math library": (lambda x, h: torch.atan2(x, h).erfc() + F.softplus(h).pow(1.5).log1p(),),
    "integers": (lambda x, h: x + 0.1 * h * (((9 * h).long() // 2 % 3 << 1) ^ 5),),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning")
@pytest.mark.parametrize("name", UPDATES)
def test_each_kind_of_operation_matches_the_loop(name, device, form):
    update, *shapes = UPDATES[name]
    cell = Step(lambda *arguments: (update(*arguments),) * 2, *shapes)
    assert_matches_the_loop(device, cell, ragged(12, lengths=SHORT), randn(3, 12))


def test_long_product_and_scatter_are_taken_in_pieces(device, form):
    def step(x, h):
        matrix = (x * h).repeat(1, 64).view(-1, 64, 70)
        sums = (matrix @ h[:, :, None]).flatten(1).repeat(1, 2)[:, :70]
        h = h.scatter_add(1, (30 * x).long() % 70, x * sums / 70)
        return h, h

    assert_matches_the_loop(device, Step(step), ragged(70, lengths=[2]), randn(1, 70))


def test_static_input_gets_its_gradient_in_the_callers_order(device, form):
    def step(x, h, static):
        pairs = static[:, None, :] * static[:, :, None]  # too wide to keep for each token
        h = (h[:, :, None] * pairs).tanh().mean(1) + x
        return h, h

    xs, rows = ragged(9, lengths=LENGTHS), len(LENGTHS)
    assert_matches_the_loop(device, Step(step), xs, randn(rows, 9), static=randn(rows, 9))


def test_states_of_any_dtype_and_width_can_trade_places(device, form):
    def step(x, state):
        a, b, count, flag, nothing = state
        return a * count[:, None], (b, a + x, count + flag, flag ^ (a[:, 0] > 0), nothing)

    counts, flags = torch.tensor([1, 2, 3]), torch.tensor([True, False, True])
    init = (randn(3, 5), randn(3, 5), counts, flags, randn(3, 0))
    assert_matches_the_loop(device, Step(step), ragged(5, lengths=SHORT), init)


def test_nan_reaches_the_maximum_of_its_own_sequence_only(device, form):
    def step(x, h):
        return None, (h + x).amax(1, keepdim=True).expand(-1, 3)

    xs = torch.tensor([[[1, torch.nan, 2]], [[1, 3, 2]]], device=device)
    _, final = up.scan(step, xs, torch.zeros(2, 3, device=device), backend="triton")
    assert final[0].isnan().all()
    assert final[1].tolist() == [3, 3, 3]


@pytest.mark.parametrize("bad", [10, -11, 2**40])
def test_index_out_of_range_raises_and_ended_sequences_are_not_checked(bad, device, form):
    table = torch.arange(10, device=device)

    def run(*jumps):
        xs = up.Ragged.from_lengths(torch.tensor(jumps, device=device), [1, 3])
        init = torch.zeros(2, dtype=torch.int64, device=device)
        return up.scan(lambda x, at: (None, table[at] + x), xs, init, backend="triton")[1]

    assert run(bad, 1, 2, 3).tolist() == [bad, 6]
    with pytest.raises(IndexError, match="out of range for a size of 10"):
        run(1, 0, bad, 0)


def test_integer_division_by_zero_raises(device, form):
    def run(*divisors):
        xs = up.Ragged.from_lengths(torch.tensor(divisors, device=device), [1, 2])
        init = torch.full((2,), 100, device=device)
        return up.scan(lambda x, n: (None, n // x), xs, init, backend="triton")[1]

    assert run(3, -7, 2).tolist() == [33, -8]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(3, 7, 0)


def test_each_pass_is_one_launch(device, monkeypatch):
    launched, launch = [], jit.launch

    def counted(kernel, programs, arguments):
        launched.append((kernel.name, programs))
        launch(kernel, programs, arguments)

    monkeypatch.setattr(jit, "launch", counted)
    assert_matches_the_loop(device, *zoo_case("sru", 8, LENGTHS, torch.float64))
    assert launched == [("forward_loop", 2), ("backward_loop", 2)]
