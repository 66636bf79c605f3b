"""`scan` among torch's other features."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import unpadded as up
from reference import BACKENDS, one_at_a_time, randn

LENGTHS = [2, 0, 3, 1]


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.hh = nn.Linear(3, 3, dtype=dtype)

    def step(self, x, h):
        h = torch.tanh(self.hh(h) + x)
        return h * x, h

    def forward(self, x, scan=up.scan):
        ys, final = scan(self.step, up.Ragged.from_lengths(x.sin(), LENGTHS), x.new_ones(4, 3))
        return torch.cat([ys.values, final])


def with_gradients(run, model, x):
    result = run(x)
    return result, *torch.autograd.grad(result.square().sum(), [x, *model.parameters()])


def assert_same_as_the_loop(run, model):
    x = randn(6, 3)
    expected = with_gradients(partial(model, scan=one_at_a_time), model, x)
    torch.testing.assert_close(with_gradients(run, model, x), expected)


def dual(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
    "forward AD": dual,
    "vectorised Jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vectorised Hessian": lambda f, x: torch.autograd.functional.hessian(
        lambda x: f(x).sum(), x, vectorize=True
    ),
    "vmap of backward": lambda f, x: torch.vmap(
        partial(torch.autograd.grad, f(x), x, retain_graph=True)
    )(torch.ones(2, 10, 3).double()),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_gives_what_it_gives_on_the_loop(name):
    model, x, transform = Model(), randn(6, 3), TRANSFORMS[name]
    model(x)
    torch.testing.assert_close(
        transform(model, x), transform(partial(model, scan=one_at_a_time), x)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_first_call_may_be_inside_torchs_checkpoint(reentrant, backend):
    class Unseen(Model):
        pass

    model, x = Unseen(), randn(6, 3)
    expected = with_gradients(partial(model, scan=one_at_a_time), model, x)
    result = checkpoint(model, x, partial(up.scan, backend=backend), use_reentrant=reentrant)
    result.square().sum().backward()
    torch.testing.assert_close((result, x.grad, model.hh.weight.grad, model.hh.bias.grad), expected)


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
def test_step_may_use_torchs_checkpoint():
    class Thrifty(Model):
        def step(self, x, h):
            return checkpoint(super().step, x, h, use_reentrant=False)

    assert_same_as_the_loop(model := Thrifty(), model)


def test_saved_tensors_may_come_back_from_a_hook_in_any_layout():
    def run(x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: torch.stack([t, t], -1).detach(), lambda t: t[..., 0]
        ):
            return model(x)

    assert_same_as_the_loop(run, model := Model())


@pytest.mark.parametrize("spoil", [lambda t: t[1:], torch.zeros_like, torch.Tensor.half])
def test_saved_bytes_that_a_hook_spoils_are_refused(spoil):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: spoil(t) if t.dtype is torch.uint8 else t.detach(), lambda t: t
    ):
        loss = Model()(randn(6, 3)).sum()
    with pytest.raises(RuntimeError, match="come back changed"):
        loss.backward()


def test_subclass_that_a_hook_returns_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: TwoTensor(t, t)):
        _, final = up.scan(Model().step, randn(2, 5, 3), randn(2, 3))
    with pytest.raises(RuntimeError, match="TwoTensor has taken the place"):
        final.sum().backward()


def test_model_runs_natively_under_torch_compile():
    model = Model()
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        assert_same_as_the_loop(partial(compiled, scan=partial(up.scan, backend="native")), model)
        model.hh.weight.data.neg_()


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_trace_holds_the_ops_and_warns_that_it_holds_the_lengths_too():
    model = Model()
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(model, randn(6, 3))
    assert_same_as_the_loop(traced, model)


def test_make_fx_holds_the_ops():
    model = Model()
    assert_same_as_the_loop(make_fx(lambda x: model(x))(randn(6, 3)), model)


def test_function_mode_is_obeyed_for_as_long_as_it_lasts():
    class SineForTanh(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.sin if func is torch.tanh else func)(*args, **(kwargs or {}))

    model = Model()
    assert_same_as_the_loop(model, model)
    with SineForTanh():
        assert_same_as_the_loop(model, model)
    assert_same_as_the_loop(model, model)


def test_flop_counter_sees_the_steps():
    with FlopCounterMode(display=False) as counter:
        Model()(randn(6, 3))
    assert counter.get_total_flops() == 6 * 2 * 3 * 3


@pytest.mark.filterwarnings("ignore:`torch.jit.script`", "ignore::unpadded.FallbackWarning")
def test_step_may_call_a_scripted_module():
    model = Model()
    model.hh = torch.jit.script(model.hh)
    for _ in range(2):
        assert_same_as_the_loop(model, model)
        model.hh.weight.data.neg_()


@pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore::unpadded.FallbackWarning")
def test_step_may_call_a_subclass_of_script_module():
    class Halves(torch.jit.ScriptModule):
        @torch.jit.script_method
        def forward(self, x):
            return x / 2

    halves = Halves()
    assert up.scan(lambda x, h: (None, halves(h + x)), torch.ones(1, 2), torch.zeros(1))[1] == 0.75


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_is_off_inside_and_half_inputs_are_widened(backend):
    model, x = Model(torch.float32), torch.randn(4, 5, 3).bfloat16().requires_grad_()
    init = torch.zeros(4, 3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        ys = up.scan(model.step, x, init, backend=backend)[0]
        actual = ys, *torch.autograd.grad(ys.sum(), x)
    ys = one_at_a_time(model.step, x.float(), init.float())[0]
    torch.testing.assert_close(actual[0], ys)
    torch.testing.assert_close(actual[1], torch.autograd.grad(ys.sum(), x)[0], atol=0.02, rtol=0.02)


def test_step_with_half_weights_stays_half_under_autocast():
    model, x = Model(torch.bfloat16), torch.randn(6, 3).bfloat16()
    with torch.autocast("cpu"):
        actual = model(x)
    torch.testing.assert_close(actual, model(x, one_at_a_time), atol=0.03, rtol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_model_that_has_run_can_be_copied(clone):
    model = Model()
    model(randn(6, 3)).sum().backward()
    twin = clone(model)
    twin.hh.weight.data.neg_()
    for each in (twin, model):
        assert_same_as_the_loop(each, each)


@pytest.mark.parametrize("backend", BACKENDS)
def test_profiler_shows_the_step_by_name(backend):
    with torch.autograd.profiler.profile() as profile:
        Model()(randn(6, 3), partial(up.scan, backend=backend)).sum().backward()
    names = {event.key for event in profile.key_averages()}
    assert "unpadded.scan(Model.step)" in names
    assert ("unpadded.scan_backward(Model.step)" in names) == (backend != "eager")


class DoublesSums(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is torch.Tensor.add else result


SUBCLASSES = {"wrapper": lambda t: TwoTensor(t, -t), "plain": lambda t: t.as_subclass(DoublesSums)}


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
@pytest.mark.parametrize("name", ["xs", "init", "weight"])
@pytest.mark.parametrize("kind", SUBCLASSES)
def test_tensor_subclass_sees_every_op_even_after_a_plain_call(kind, name):
    def run(backend, xs, init, weight):
        return up.scan(lambda x, h: (None, h * weight + x), xs, init, backend=backend)[1]

    tensors = {"xs": torch.randn(2, 4, 3), "init": torch.randn(2, 3), "weight": torch.randn(3)}
    run("native", **tensors)
    tensors[name] = SUBCLASSES[kind](tensors[name])
    with pytest.raises(up.CompileError):
        run("native", **tensors)
    assert repr(run("auto", **tensors)) == repr(run("eager", **tensors))


def test_incoming_gradient_may_be_of_a_subclass():
    x, seed = randn(6, 3), torch.randn(10, 3).double()
    result = Model()(x)
    (expected,) = torch.autograd.grad(result, x, seed, retain_graph=True)
    (actual,) = torch.autograd.grad(result, x, TwoTensor(seed, -seed))
    torch.testing.assert_close((actual.a, actual.b), (expected, -expected))


def test_fake_tensors_give_shapes_even_after_a_real_call():
    model, xs, init = Model(), randn(2, 5, 3), randn(2, 3)
    up.scan(model.step, xs, init)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for arguments in ((xs, init), (mode.from_tensor(xs), mode.from_tensor(init))):
            assert up.scan(model.step, *arguments)[0].shape == (2, 5, 3)
            with pytest.raises(up.CompileError, match="dispatch mode"):
                up.scan(model.step, *arguments, backend="native")


def test_default_device_does_not_reach_native_code():
    model, xs, init = Model(), randn(2, 5, 3), randn(2, 3)
    expected = up.scan(model.step, xs, init)
    with torch.device("meta"):
        actual = up.scan(model.step, xs, init, backend="native")
    torch.testing.assert_close(actual, expected)


def test_weights_on_another_device_raise_as_in_torch():
    weight = torch.ones(3)
    run = partial(up.scan, lambda x, h: (None, h * weight), torch.ones(2, 4, 3), torch.ones(2, 3))
    run()
    weight = weight.to("meta")
    with pytest.raises(RuntimeError, match="device"):
        run()


def test_step_that_moves_its_weights_itself_runs_eagerly():
    weight, xs = torch.ones(3), torch.ones(2, 4, 3, device="meta")
    with pytest.warns(up.FallbackWarning):
        _, final = up.scan(lambda x, h: (None, h * weight.to(h)), xs, xs[:, 0])
    assert final.is_meta


@pytest.mark.parametrize("lengths", [[2, 0, 4], (2, 0, 4)])
def test_a_ragged_may_be_made_of_fake_tensors(lengths):
    with FakeTensorMode():
        assert up.Ragged.from_lengths(torch.ones(6, 3), lengths).lengths.shape == (3,)
