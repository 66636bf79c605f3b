"""What the Triton backend cannot run is a `CompileError` that says why."""

import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import unpadded as up

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def run(step, width, dtype=torch.float32, **options):
    xs, init = torch.ones(2, 2, width, dtype=dtype), torch.ones(2, width, dtype=dtype)
    return up.scan(step, xs, init.requires_grad_(), backend="triton", **options)[1]


def test_importing_the_package_does_not_import_triton():
    code = "import sys, unpadded.backends.triton; print('triton' in sys.modules)"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.stdout == "False\n", finished.stderr


@pytest.mark.parametrize(
    ("found", "message"),
    [(None, "it is not installed"), (SimpleNamespace(__version__="3.5.1"), "3.6 or newer")],
    ids=["missing", "old"],
)
def test_missing_or_old_triton_is_named_with_the_way_to_get_it(found, message, monkeypatch):
    def step(x, h):
        return None, x * h * len(message)

    up.scan(step, torch.ones(1, 1, 1), torch.ones(1, 1), backend="torch")  # for torch's imports
    monkeypatch.setitem(sys.modules, "triton", found)
    with pytest.raises(up.CompileError, match=message) as caught:
        run(step, 3)
    assert "pip install triton" in str(caught.value)


@needs_triton
def test_cpu_tensors_are_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(up.CompileError, match=r"runs on cpu.*TRITON_INTERPRET=1"):
        run(lambda x, h: (None, x + h), 3)


@needs_triton
def test_ragged_static_input_is_refused():
    memory = up.Ragged.from_lengths(torch.randn(5, 3), [2, 3])
    with pytest.raises(up.CompileError, match="ragged static input"):
        run(lambda x, h, keys: (None, (keys * h[:, None]).sum(1)), 3, static=memory)


@needs_triton
@pytest.mark.parametrize("name", ["UNPADDED_TRITON_FORM", "UNPADDED_CUDA_GRAPHS"])
def test_misspelt_setting_is_named(name, monkeypatch):
    monkeypatch.setenv("UNPADDED_TRITON_FORM", "stepwise")
    monkeypatch.setenv(name, "yes")
    with pytest.raises(ValueError, match=f"{name} must be .*, but is 'yes'"):
        run(lambda x, h: (None, x + h), 3)
