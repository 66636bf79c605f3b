"""What every test can rely on: an empty kernel cache, a fixed seed, and no silent fallback."""

import pytest
import torch

from platforms import older_x86
from unpadded.steps import variants


def pytest_addoption(parser):
    parser.addoption(
        "--isa", choices=older_x86.PROCESSOR_OF, help="generate code for this instruction set"
    )


def pytest_configure(config):
    # A fallback gives the right answer, so a test of compiled code would pass without running any.
    config.addinivalue_line("filterwarnings", "error::unpadded.FallbackWarning")
    if isa := config.getoption("isa"):
        older_x86.generate_for(isa)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNPADDED_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.delenv("UNPADDED_BACKEND", raising=False)
        yield


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture
def compiles(monkeypatch):
    """A note for each attempt to compile."""
    notes, original = [], variants.compile_executable
    monkeypatch.setattr(
        variants, "compile_executable", lambda *args: notes.append(None) or original(*args)
    )
    return notes
