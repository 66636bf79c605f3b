"""A small call that is like an earlier one takes a short way, which must notice every change."""

import pytest
import torch
from torch import nn

import unpadded as up
from reference import assert_matches_reference, first_tokens, one_at_a_time, ragged, randn
from unpadded.recurrence.call import Call
from unpadded.steps.compiled import CompiledStep


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.hh, self.gain = nn.Linear(3, 3).double(), 0.5

    def forward(self, x, h):
        h = torch.tanh(self.hh(h) * self.gain + (sum(x) if isinstance(x, tuple) else x))
        return {"y": 2 * h}, h


@pytest.fixture(params=[True, False], ids=["training", "inference"], autouse=True)
def gradients(request):
    with torch.set_grad_enabled(request.param):
        yield


@pytest.fixture
def long_ways(monkeypatch):
    notes, original = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *args: notes.append(None) or original(*args))
    return notes


def check(step, xs, init, cell=None, **options):
    """Twice, since the first may only leave the way open."""
    for _ in range(2):
        if torch.is_grad_enabled():
            weights = dict((cell or step).named_parameters())
            assert_matches_reference(step, xs, init, backend="auto", weights=weights, **options)
        else:
            (ys, final), wanted = (f(step, xs, init, **options) for f in (up.scan, one_at_a_time))
            assert (type(ys["y"]), ys["y"].shape) == (type(wanted[0]["y"]), wanted[0]["y"].shape)
            torch.testing.assert_close([*ys["y"], final], [*wanted[0]["y"], wanted[1]])


INPUTS = {
    "ragged": lambda: ragged(3, lengths=[2, 0, 4]),
    "two raggeds": lambda: (ragged(3, lengths=[2, 0, 4]), ragged(3, lengths=[2, 0, 4])),
    "dense": lambda: randn(3, 2, 3),
    "transposed": lambda: randn(2, 3, 3).transpose(0, 1),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("inputs", INPUTS)
def test_another_model_and_other_values_go_the_short_way(inputs, reverse, long_ways):
    check(Cell(), INPUTS[inputs](), randn(3, 3), reverse=reverse)
    long_ways.clear()
    check(Cell(), INPUTS[inputs](), randn(3, 3), reverse=reverse)
    assert not long_ways


def test_the_same_tokens_may_be_cut_in_another_way(long_ways):
    cell, init = Cell(), randn(3, 3)
    check(cell, ragged(3, lengths=[2, 0, 4]), init)
    long_ways.clear()
    for lengths in ([4, 2, 0], [2, 2, 2], [2, 0, 4]):
        check(cell, ragged(3, lengths=lengths), init)
    assert not long_ways


def test_compiled_steps_of_one_shape_keep_their_own_programs(long_ways):
    cells, xs, init = [Cell(), Cell()], ragged(3, lengths=[2, 0, 4]), randn(3, 3)
    cells[1].gain = -2.0
    steps = [up.compile(cell, first_tokens(xs, init), init) for cell in cells]
    for _ in range(2):
        long_ways.clear()
        for step, cell in zip(steps, cells, strict=True):
            torch.testing.assert_close(up.scan(step, xs, init)[1], one_at_a_time(cell, xs, init)[1])
    assert not long_ways


@pytest.mark.parametrize(
    "change",
    [
        lambda cell: setattr(cell, "gain", 0.25),
        lambda cell: setattr(cell, "hh", nn.Linear(3, 3, bias=False).double()),
        lambda cell: setattr(cell.hh.weight, "data", cell.hh.weight.data.t()),
        lambda cell: cell.hh.register_forward_hook(lambda module, x, y: -y),
    ],
    ids=["a float", "a module", "a weight's strides", "a hook"],
)
def test_a_change_to_the_step_is_seen(change):
    cell, xs, init = Cell(), ragged(3, lengths=[2, 0, 4]), randn(3, 3)
    check(cell, xs, init)
    change(cell)
    check(cell, xs, init)


def test_a_ragged_beside_a_dense_input_gives_a_ragged():
    for xs in [(randn(3, 2, 3), randn(3, 2, 3)), (ragged(3, lengths=[2, 2, 2]), randn(3, 2, 3))]:
        check(Cell(), xs, randn(3, 3))


def test_lengths_that_do_not_fit_are_refused():
    cell, init = Cell(), randn(3, 3)
    xs, other = ragged(3, lengths=[2, 0, 4]), ragged(3, lengths=[4, 0, 2])
    check(cell, xs, init)
    check(cell, (xs, xs), init)
    with pytest.raises(ValueError, match="must have the same lengths"):
        up.scan(cell, (xs, other), init)
    with pytest.raises(ValueError, match="init has 3 rows, but xs has 4 sequences"):
        up.scan(cell, ragged(3, lengths=[2, 0, 3, 1]), init)
    xs.offsets[1] = 99
    with pytest.raises(ValueError, match="offsets must never decrease"):
        up.scan(cell, xs, init)
    xs.offsets.data = torch.tensor([0.0, 2.0, 2.0, 6.0])
    with pytest.raises(ValueError, match="offsets must be an int64 tensor"):
        up.scan(cell, xs, init)


def test_the_final_state_has_the_keys_of_its_own_call():
    def step(x, state):
        return None, {key: h + x for key, h in state.items()}

    for key in (1, 1, True):
        (found,) = up.scan(step, randn(1, 2), {key: randn(1)})[1]
        assert found is key


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
def test_a_step_may_catch_its_own_index_error():
    table = torch.arange(4.0)

    def step(ids, total):
        try:
            return None, total + table[ids]
        except IndexError:
            return None, total - 1

    for _ in range(2):
        assert up.scan(step, torch.tensor([[1, 3]]), torch.zeros(1))[1] == 4
    assert up.scan(step, torch.tensor([[3, 9]]), torch.zeros(1))[1] == 2


def test_another_backend_is_obeyed(monkeypatch):
    cell, xs, init, backends = Cell(), ragged(3, lengths=[2, 0, 4]), randn(3, 3), []
    check(cell, xs, init)
    run = CompiledStep.run
    monkeypatch.setattr(CompiledStep, "run", lambda c, *a: backends.append(c.backend) or run(c, *a))
    up.scan(cell, xs, init, backend="torch")
    monkeypatch.setenv("UNPADDED_BACKEND", "torch")
    up.scan(cell, xs, init)
    assert backends == ["torch", "torch"]


def test_the_profiler_sees_a_warm_call():
    cell, xs, init = Cell(), ragged(3, lengths=[2, 0, 4]), randn(3, 3)
    check(cell, xs, init)
    with torch.profiler.profile() as profile:
        up.scan(cell, xs, init)
    assert "unpadded.scan(Cell)" in {event.name for event in profile.events()}
