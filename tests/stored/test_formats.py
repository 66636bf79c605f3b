"""What an earlier release stored opens, and gives the results that it gave then."""

import pickle
from pathlib import Path

import pytest
import torch

import unpadded as up
import unpadded.fluid as fluid
from tests.stored.write import LAYERS, new_program, new_sampler


@pytest.fixture(params=["format_1"])
def folder(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def data(folder):
    return torch.load(folder / "data.pt")


def assert_same_tokens(ys, stored):
    assert ys.lengths.tolist() == stored.lengths.tolist()
    torch.testing.assert_close(ys.values, stored.values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_pickled_layer_and_state_dict(name, folder, data):
    rebuilt = LAYERS[name]().eval()
    rebuilt.load_state_dict(data["state_dicts"][name])
    for layer in (rebuilt, torch.load(folder / "layers.pt", weights_only=False)[name]):
        assert_same_tokens(layer(data["xs"])[0], data["outputs"][name])


def test_sampler_state(data):
    sampler = new_sampler()
    sampler.load_state_dict(data["sampler"])
    assert list(sampler) == data["rest of epoch 1"]


def test_pickled_sampler(folder, data):
    sampler = pickle.loads((folder / "sampler.pickle").read_bytes())
    assert sampler.state_dict() == data["sampler"]
    sampler.set_epoch(2)
    assert list(sampler) == data["epoch 2"]


def test_fluid_checkpoint(folder, data):
    with fluid.scope_guard(fluid.Scope()):
        main, output, executor = new_program()
        fluid.load(main, str(folder / "model"), executor)
        assert_same_tokens(fluid.to_module(main, "x", output)(data["xs"]), data["outputs"]["fluid"])


@pytest.mark.parametrize("name", ["float32.step", "bfloat16.step", "int8.step", "int8.pickle"])
def test_frozen_step(name):
    path = Path(__file__).with_name("step_format_1") / name
    step = up.load(path) if path.suffix == ".step" else pickle.loads(path.read_bytes())
    data = torch.load(path.with_name("data.pt"))
    (xs, init, memory), (stored_ys, stored_final) = data["arguments"], data[path.stem]
    ys, final = up.scan(step, xs, init, static=memory)
    assert_same_tokens(ys, stored_ys)
    torch.testing.assert_close(final, stored_final, atol=1e-4, rtol=1e-4)


def test_scan_in_an_exported_graph():
    call, stored = torch.load(Path(__file__).with_name("step_format_1") / "operator.pt")
    tokens = call[2][0].requires_grad_()
    final, ys, _ = torch.ops.unpadded.scan(*call)
    results = [final, ys, *torch.autograd.grad(final.sum(), tokens)]
    torch.testing.assert_close(results, stored, atol=1e-4, rtol=1e-4)
