"""The stepwise form: when it runs, what it launches, and its results at sizes that only it takes.

`test_triton.py` runs the zoo and every kind of operation in this form too.
"""

import copy
import importlib.util
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import unpadded as up
from backends import test_triton
from backends.test_triton import (
    LENGTHS,
    ON_A_GPU,
    SHORT,
    Step,
    assert_matches_the_loop,
    outcome,
    zoo_case,
)
from benchmarks.cells import CELLS
from reference import assert_close, first_tokens, map_leaves, one_at_a_time, ragged, randn
from unpadded.backends.triton import jit
from unpadded.backends.triton.stepwise import launches, replay
from unpadded.backends.triton.stepwise.time_loop import TimeLoop
from unpadded.compiler.record import in_carriers
from unpadded.steps import executable

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
    pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning"),
]
device = test_triton.device
on_triton = partial(up.scan, backend="triton")


@pytest.fixture
def stepwise(monkeypatch):
    monkeypatch.setenv("UNPADDED_TRITON_FORM", "stepwise")


def keep_half_precision(monkeypatch):
    """As on a GPU. On the CPU a trace is widened to float32 before any backend sees it."""
    monkeypatch.setattr(executable, "in_carriers", lambda trace, widens: in_carriers(trace, False))


def forms(device, cell, xs, init):
    """What `explain` says of each pass."""
    xs, init = map_leaves(lambda leaf: leaf.to(device), (xs, init))
    text = up.explain(copy.deepcopy(cell).to(device), xs, init, backend="triton").text
    return re.findall(r"(?:form|because): +(.*)", text)


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lstm_of_1024_is_a_product_and_a_kernel_a_step(reverse, device):
    case = zoo_case("lstm", 1024, SHORT, torch.float32)
    assert_matches_the_loop(device, *case, reverse=reverse)
    forward, why, backward, _ = forms(device, *case)
    assert forward == backward == "stepwise, with 1 product and 1 kernel a step"
    assert "take 256 KiB, and the limit is 128 KiB" in why


def test_each_pass_takes_the_form_that_it_fits(device):
    # Narrow forward, and wide once the weight is transposed.
    cell = Step(lambda x, h, w: (None, x + (h.repeat(1, 256) @ w / 64).tanh()), (4096, 16))
    case = cell, ragged(16, lengths=[2]), randn(1, 16)
    assert [form.partition(",")[0] for form in forms(device, *case)[:2]] == [
        "persistent",
        "stepwise",
    ]


def test_kernel_that_a_smaller_gpu_has_no_room_for_gives_way(device, monkeypatch):
    def no_room(*arguments, **options):
        raise jit.import_triton().OutOfResources(131072, 101376, "shared memory")

    def function(text, name, interpreted, real=jit._function):
        return {(1,): no_room} if name.endswith("loop") else real(text, name, interpreted)

    monkeypatch.setattr(jit, "_function", function)
    case = Step(lambda x, h: (h, x - 3 * h)), ragged(3, lengths=SHORT), randn(3, 3)
    assert_matches_the_loop(device, *case)
    assert "131072 of shared memory, and the limit is 101376" in forms(device, *case)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "dtype", "reverse"), [(40, torch.float64, True), (32, torch.float32, False)]
)
@pytest.mark.parametrize("name", CELLS)
def test_zoo_cell_matches_the_loop_on_many_lengths(name, hidden, dtype, reverse, device, stepwise):
    assert_matches_the_loop(device, *zoo_case(name, hidden, LENGTHS, dtype), reverse=reverse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hidden"), [("layernorm_lstm", 600), ("gru", 1100), ("crf_forward", 130)]
)
def test_cell_beyond_the_limits_matches_the_loop(name, hidden, device):
    case = zoo_case(name, hidden, SHORT, torch.float64)
    assert forms(device, *case)[0].startswith("stepwise")
    assert_matches_the_loop(device, *case, reverse=True)


@pytest.mark.slow
def test_state_of_40_000_is_normalised_over_several_kernels(device):
    cell = Step(lambda x, h: (None, F.layer_norm(x * h, [40_000])))
    case = cell, ragged(40_000, lengths=[2, 1]), randn(2, 40_000)
    assert forms(device, *case)[0] == "stepwise, with 0 products and 3 kernels a step"
    assert_matches_the_loop(device, *case)


def test_stages_match_as_kernels_of_their_own(device, stepwise, monkeypatch):
    monkeypatch.setattr(launches, "_MOST_FOR_ONE_PROGRAM", 0)
    cell = Step(lambda x, h: ((x * h).softmax(1),) * 2)
    case = cell, ragged(600, lengths=[1, 2]), randn(2, 600)
    assert forms(device, *case)[0] == "stepwise, with 0 products and 3 kernels a step"
    assert_matches_the_loop(device, *case, reverse=True)


def matrices(x, h):
    return (h.view(-1, 2, 16, 16) @ (x * h).view(-1, 2, 16, 16)).flatten(1).tanh()


def grouped(lines, x, h, weight):
    return x * torch.einsum("bgmk,gkn->bgmn", h.view(-1, 2, lines, 10), weight).flatten(1)


# name: (the next state, its width, the products of a forward step, and its weights' shapes)
PRODUCTS = {
    "of two states": (matrices, 512, 1),
    "of many lines": (lambda x, h, w: x * (h.view(-1, 3, 10) @ w).flatten(1), 30, 1, (10, 10)),
    "for each line": (partial(grouped, 2), 40, 2, (2, 10, 10)),
    "for each group": (partial(grouped, 5), 100, 2, (2, 10, 10)),
    "of a slice": (lambda x, h, w: x * (h[:, 3:13] @ w), 20, 1, (10, 20)),
    "of every other element": (lambda x, h, w: x * (h[:, ::2] @ w), 20, 1, (10, 20)),
    "that is the state": (lambda x, h, v, w: (x * h) @ v @ w, 10, 2, (10, 12), (12, 10)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_kind_of_product_goes_to_cublas(name, device, stepwise):
    update, width, count, *shapes = PRODUCTS[name]
    cell = Step(lambda *arguments: (update(*arguments),) * 2, *shapes)
    case = cell, ragged(width, lengths=[1, 2]), randn(2, width)
    assert f"with {count} product" in forms(device, *case)[0]
    assert_matches_the_loop(device, *case)


@pytest.mark.parametrize(
    ("update", "repeats"),
    [
        pytest.param(lambda h: (h + h.roll(1, 1)) / 2, 14, id="doubling"),
        pytest.param(lambda h: h.sin(), 400, id="deep", marks=pytest.mark.slow),
    ],
)
def test_long_chain_is_cut_before_its_source_explodes(update, repeats, device, stepwise):
    def step(x, h):
        for _ in range(repeats):
            h = update(h)
        return None, h + x

    xs, init = torch.randn(1, 1, 5, device=device), torch.randn(1, 5, device=device)
    compiled = up.compile(step, xs[:, 0], init, backend="triton")
    assert len(compiled.source().splitlines()) < 2000
    assert_close({"h": up.scan(compiled, xs, init)[1]}, {"h": step(xs[:, 0], init)[1]})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_each_result_as_torch_does(dtype, device, monkeypatch):
    def step(x, h):
        h = (x * h + 0.3) / (h.abs().amax(1, keepdim=True) + x.sum(1, keepdim=True).abs())
        return h, h

    keep_half_precision(monkeypatch)
    case = Step(step), ragged(7, lengths=SHORT, dtype=dtype), randn(3, 7, dtype=dtype)
    assert f"computes in {dtype}" in forms(device, *case)[1]
    ys, final = on_triton(*(part.to(device) for part in case))
    wanted_ys, wanted_final = one_at_a_time(*case)
    assert torch.equal(ys.values.cpu(), wanted_ys.values)
    assert torch.equal(final.cpu(), wanted_final)


def errors(found, exact):
    """Of each tensor, relative to its largest value."""
    floats = {name: t.detach().double() for name, t in exact.items() if t.is_floating_point()}
    return {
        n: float((found[n].detach() - t).abs().max() / t.abs().max()) for n, t in floats.items()
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name", [n if n == "lstm" else pytest.param(n, marks=pytest.mark.slow) for n in CELLS]
)
def test_half_precision_is_within_a_few_roundings_of_float64(name, dtype, device, monkeypatch):
    keep_half_precision(monkeypatch)
    cell, xs, init = zoo_case(name, 16, SHORT, dtype)
    arguments = {"xs": xs, "init": init}
    wide = map_leaves(lambda t: t.to(torch.float64) if t.dtype is dtype else t, arguments)
    exact = outcome(one_at_a_time, "cpu", copy.deepcopy(cell).double(), wide, False)
    found = outcome(on_triton, device, cell, arguments, False)
    assert f"computes in {dtype}" in forms(device, cell, xs, init)[1]
    assert max(errors(found, exact).values()) <= 4 * torch.finfo(dtype).eps


def test_products_rounded_to_bfloat16_match_the_torch_backend(device):
    def scan(backend, cell, xs, init, reverse):
        examples = first_tokens(xs, init), init
        return up.scan(up.compile(cell, *examples, backend=backend, precision="bfloat16"), xs, init)

    cell, xs, init = zoo_case("gru", 16, SHORT, torch.float32)
    found, wanted = (
        outcome(partial(scan, backend), device, cell, {"xs": xs, "init": init}, False)
        for backend in ("triton", "torch")
    )
    assert_close(found, wanted)


def test_autocast_does_not_reach_the_products(device, stepwise):
    cell, xs, init = zoo_case("lstm", 16, SHORT, torch.float32)
    arguments = {"xs": xs, "init": init}
    with torch.autocast(device, torch.bfloat16):
        found = outcome(on_triton, device, cell, arguments, False)
    assert_close(found, outcome(one_at_a_time, "cpu", cell, arguments, False))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = [t for t in (*args, *(kwargs or {}).values()) if isinstance(t, torch.Tensor)]
        assert result.untyped_storage().data_ptr() in [
            t.untyped_storage().data_ptr() for t in given
        ]
        self.seen.add(str(op).removeprefix("aten."))
        return result


def test_steps_neither_allocate_nor_wait(device, stepwise, monkeypatch):
    ops, run, launch = Ops(), TimeLoop.run, jit.launch

    def watched(loop):
        with ops:
            run(loop)

    def unwatched(*arguments):
        with _disable_current_modes():  # the interpreter copies a kernel's arguments
            launch(*arguments)

    def step(x, h, table, weight, heads):
        h = F.layer_norm(table[h.argmax(1)] + (x * h) @ weight, [20])
        h = torch.einsum("bgk,gkn->bgn", h.view(-1, 2, 10), heads).flatten(1)
        return h, h

    monkeypatch.setattr(TimeLoop, "run", watched)
    monkeypatch.setattr(jit, "launch", unwatched)
    cell = Step(step, (20, 20), (20, 20), (2, 10, 10))
    assert_matches_the_loop(device, cell, ragged(20, lengths=SHORT), randn(3, 20))
    assert ops.seen == {"mm.out", "bmm.out", "as_strided.default", "copy_.default", "zero_.default"}


@pytest.fixture
def captures(monkeypatch):
    notes, capture = [], replay.capture
    monkeypatch.setattr(replay, "capture", lambda loop: notes.append(None) or capture(loop))
    return notes


def elman(x, h, weight):
    h = (x + h @ weight).tanh()
    return h, h


def test_lengths_that_return_are_replayed_on_new_values(device, stepwise, captures, monkeypatch):
    monkeypatch.setenv("UNPADDED_CUDA_GRAPHS", "1")
    for lengths, captured in [([2, 1], 0), ([2, 1], 2), ([1, 2], 2), ([1, 2, 0], 2)]:
        case = Step(elman, (10, 10)), ragged(10, lengths=lengths), randn(len(lengths), 10)
        assert_matches_the_loop(device, *case)
        assert len(captures) == captured


def test_replay_leaves_what_an_earlier_call_saved(device, stepwise, monkeypatch):
    def thrice(scan, cell, xs, init, reverse):
        for _ in range(3):
            xs, init = scan(cell, xs, init)
        return xs, init

    monkeypatch.setenv("UNPADDED_CUDA_GRAPHS", "1")
    cell, arguments = Step(elman, (9, 9)), {"xs": ragged(9, lengths=[2]), "init": randn(1, 9)}
    found = outcome(partial(thrice, on_triton), device, cell, arguments, False)
    assert_close(found, outcome(partial(thrice, one_at_a_time), "cpu", cell, arguments, False))


def test_nothing_is_captured_unless_it_is_asked_for(device, stepwise, captures):
    xs, init = torch.ones(1, 1, 2, device=device), torch.ones(1, 2, device=device)
    for _ in range(3):
        on_triton(lambda x, h: (None, x + h), xs, init)
    assert not captures


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_A_GPU)], indirect=True)
def test_zoo_cell_matches_the_loop_as_a_cuda_graph(name, device, stepwise, captures, monkeypatch):
    monkeypatch.setenv("UNPADDED_CUDA_GRAPHS", "1")
    cell, *_ = zoo_case(name, 128, LENGTHS, torch.float64)
    for _ in range(3):
        assert_matches_the_loop(device, cell, *zoo_case(name, 128, LENGTHS, torch.float64)[1:])
    assert len(captures) == 2
