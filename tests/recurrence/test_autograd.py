"""`scan` behaves under autograd as the loop that defines it does."""

from functools import partial

import pytest
import torch

import unpadded as up
from reference import BACKENDS, assert_close, assert_matches_reference, one_at_a_time, ragged, randn

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

LENGTHS = [2, 0, 3, 1]


@pytest.fixture
def inputs():
    return {"x": randn(6, 3), "h": randn(4, 3), "gate": randn(4, 3), "w": randn(3, 3)}


@pytest.fixture
def scan(backend):
    return partial(up.scan, backend=backend)


def run(scan, x, h, gate, w):
    def step(x, h, gate):
        h = torch.tanh(h @ w + x * gate)
        return h * x, h

    ys, final = scan(step, up.Ragged.from_lengths(x, LENGTHS), h, static=gate)
    return ys.values, final


def loss(scan, inputs):
    ys, final = run(scan, **inputs)
    return ys.sin().sum() + final.square().sum()


def gradients(value, inputs, **options):
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    found = torch.autograd.grad(value, list(wanted.values()), materialize_grads=True, **options)
    return dict(zip(wanted, found, strict=True))


def expected_gradients(inputs):
    return gradients(loss(one_at_a_time, inputs), inputs)


def test_gradients_match_finite_differences(scan, inputs):
    assert torch.autograd.gradcheck(partial(run, scan), tuple(inputs.values()))


def test_second_gradients_match_finite_differences(scan, inputs):
    assert torch.autograd.gradgradcheck(partial(run, scan), tuple(inputs.values()), fast_mode=True)


def test_gradient_penalty_matches_the_loop(scan, inputs):
    def penalised(scan):
        first = gradients(loss(scan, inputs), inputs, create_graph=True)
        return gradients(sum(gradient.square().sum() for gradient in first.values()), inputs)

    assert_close(penalised(scan), penalised(one_at_a_time))


def test_retained_graph_gives_the_same_gradients_twice(scan, inputs):
    value = loss(scan, inputs)
    assert_close(gradients(value, inputs, retain_graph=True), expected_gradients(inputs))
    assert_close(gradients(value, inputs), expected_gradients(inputs))


def test_freed_graph_refuses_a_second_backward(scan, inputs):
    _, final = run(scan, **inputs)
    final.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        final.sum().backward()


def test_later_call_does_not_disturb_an_earlier_graph(scan, inputs):
    value = loss(scan, inputs)
    loss(scan, {name: randn(*tensor.shape) for name, tensor in inputs.items()}).backward()
    assert_close(gradients(value, inputs), expected_gradients(inputs))


@pytest.mark.parametrize("used", [0, 1], ids=["ys", "final"])
def test_one_output_may_go_unused(scan, inputs, used):
    actual, expected = (run(way, **inputs)[used].sum() for way in (scan, one_at_a_time))
    assert_close(gradients(actual, inputs), gradients(expected, inputs))


def test_unused_output_with_an_infinite_slope_adds_no_nan(scan):
    def step(x, h):
        return (h - h).sqrt(), h * x

    xs, inputs = randn(2, 3, 4), {"init": randn(2, 4)}
    _, final = scan(step, xs, inputs["init"])
    assert_close(gradients(final.sum(), inputs), {"init": xs.prod(1)})


def test_inputs_that_the_step_ignores_get_no_gradient(backend):
    def step(x, state, _):
        return state[0], (state[0] * x[0], state[1])

    xs, init = (randn(2, 3, 4), randn(2, 3, 1)), (randn(2, 4), randn(2, 5))
    assert_matches_reference(step, xs, init, backend=backend, static=randn(2, 6))


ZERO_SLOPES = {
    "sign": lambda x, static: x * static.sign(),
    "dropped by a slice": lambda x, static: torch.cat([static, x], 1)[:, 2:],
    "sign of a product": lambda x, static: x * (static * static[:, :1]).sign(),
    "no width": lambda x, static: x + static[:, :0].sum(1, keepdim=True),
}


@pytest.mark.parametrize("name", ZERO_SLOPES)
def test_a_static_may_have_a_gradient_of_zero(name, backend):
    def step(x, h, static):
        return ZERO_SLOPES[name](x, static) * h, h + x

    options = {"static": randn(3, 2), "backend": backend}
    assert_matches_reference(step, randn(3, 4, 2), randn(3, 2), **options)


def test_a_ragged_static_may_have_a_gradient_of_zero(backend):
    def step(x, h, memory):
        return None, h * x + memory.sign().sum(1)

    options = {"static": ragged(2, lengths=[2, 5, 1]), "backend": backend}
    assert_matches_reference(step, randn(3, 4, 2), randn(3, 2), **options)


@pytest.mark.parametrize("name", ["x", "h", "gate", "w"])
def test_any_input_may_be_the_only_one_with_a_gradient(scan, inputs, name):
    inputs = {key: tensor.requires_grad_(key == name) for key, tensor in inputs.items()}
    assert_close(gradients(loss(scan, inputs), inputs), expected_gradients(inputs))


def test_no_graph_is_built_if_no_input_asks_for_one(scan, inputs):
    ys, final = run(scan, **{name: tensor.detach() for name, tensor in inputs.items()})
    assert not ys.requires_grad and not final.requires_grad


@pytest.mark.parametrize("name", ["x", "h", "w"])
def test_tensor_hook_runs_once_on_the_whole_gradient(scan, inputs, name):
    expected, seen = expected_gradients(inputs)[name], []

    def double(gradient):
        seen.append(gradient)
        return 2 * gradient

    with inputs[name].register_hook(double):
        actual = gradients(loss(scan, inputs), inputs)[name]
    assert len(seen) == 1
    assert_close({"seen": seen[0], name: actual}, {"seen": expected, name: 2 * expected})
    assert_close(gradients(loss(scan, inputs), inputs), expected_gradients(inputs))


def test_weight_changed_in_place_before_backward_raises(scan, inputs):
    value = loss(scan, inputs)
    inputs["w"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("name", ["x", "h", "gate", "ys", "final"])
def test_other_change_in_place_raises_or_leaves_the_gradients_right(scan, inputs, name):
    # A backend may hold its own copy of these, and then it has no reason to raise.
    expected = gradients(sum(t.sum() for t in run(one_at_a_time, **inputs)), inputs)
    ys, final = run(scan, **inputs)
    value = ys.sum() + final.sum()
    {**inputs, "ys": ys, "final": final}[name].detach().mul_(2)
    try:
        actual = gradients(value, inputs)
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        assert_close(actual, expected)


def test_backward_leaves_the_incoming_gradients_alone(scan, inputs):
    outputs = run(scan, **inputs)
    seeds = [torch.ones_like(output) for output in outputs]
    torch.autograd.backward(outputs, seeds)
    assert all((seed == 1).all() for seed in seeds)


def test_inference_mode_works_and_does_not_spoil_training(scan, inputs):
    with torch.inference_mode():
        value = loss(scan, {name: tensor.clone() for name, tensor in inputs.items()})
    assert not value.requires_grad
    assert_close({"loss": value}, {"loss": loss(one_at_a_time, inputs)})
    assert_close(gradients(loss(scan, inputs), inputs), expected_gradients(inputs))


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
def test_torch_func_grad_gives_the_gradients_or_a_named_backend_refuses(backend, inputs):
    def functional(backend):
        return torch.func.grad(partial(loss, partial(up.scan, backend=backend)))(inputs)

    assert_close(functional("auto"), expected_gradients(inputs))
    try:
        actual = functional(backend)
    except up.CompileError as error:
        assert backend != "eager" and "torch.func" in str(error)
    else:
        assert_close(actual, expected_gradients(inputs))


def test_equal_gradients_do_not_share_memory(backend):
    a, b, c = (torch.randn(shape, requires_grad=True) for shape in (4, 4, (2, 2)))

    def step(x, h):
        h = (x + h + a + b + c.flatten()).tanh()
        return h, h

    up.scan(step, torch.randn(2, 3, 4), torch.zeros(2, 4), backend=backend)[0].sum().backward()
    before = b.grad.clone()
    a.grad.zero_()
    c.grad.zero_()
    assert before.any() and torch.equal(b.grad, before)
