"""The kernels compile to machine code for an H100, and fit on it. This needs no GPU."""

import importlib.util
import re
import subprocess
import sys

import pytest
import torch

import unpadded as up
from backends.test_triton import UPDATES, Step, zoo_case
from backends.test_triton_stepwise import keep_half_precision
from benchmarks.cells import CELLS
from reference import named_tensors, ragged, randn
from unpadded.backends.triton import jit
from unpadded.backends.triton.elementwise import LIBDEVICE

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

H100, SHARED_BYTES = 90, 227 * 1024
_MOST_SPILLED_BYTES = 64  # of one thread


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Compiles the kernels that a scan and its backward pass would launch."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def build(cell, xs, init):
        kernels = []
        with monkeypatch.context() as patch:
            patch.setattr(jit, "is_interpreted", lambda: True)
            patch.setattr(jit, "launch", lambda kernel, *_: kernels.append(kernel))
            results = named_tensors(up.scan(cell, xs, init, backend="triton"), "result")
            if differentiable := [t.sum() for t in results.values() if t.requires_grad]:
                sum(differentiable).backward()
        return [jit.compile_for(kernel, H100) for kernel in dict.fromkeys(kernels)]

    return build


def resources(compiled, folder):
    """A thread's registers, and the bytes of its stack, which is where registers spill to."""
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [sys.modules["triton"].knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"]
    usage = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage.stdout).groups())


@pytest.mark.parametrize("name", ["lstm", "gru", "layernorm_lstm"])
def test_cell_of_128_fits_an_h100_and_multiplies_in_full_precision(name, build, tmp_path):
    forward, backward = build(*zoo_case(name, 128, [2, 1], torch.float32))
    for compiled in (forward, backward):
        shared, (registers, spilled) = compiled.metadata.shared, resources(compiled, tmp_path)
        print(f"{name} {compiled.name}: {shared=} {registers=} {spilled=}")
        assert shared <= SHARED_BYTES
        assert spilled <= _MOST_SPILLED_BYTES
        assert "tt.dot" in compiled.asm["ttir"]
        assert "fma.rn.f32" in compiled.asm["ptx"]
        assert "tf32" not in compiled.asm["ptx"]


def test_persistent_kernel_follows_torchs_tf32_setting(build, monkeypatch):
    case = zoo_case("elman_lm", 16, [1], torch.float32)
    with torch.no_grad():
        (exact,) = build(*case)
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        (fast,) = build(*case)
    assert "tf32" not in exact.asm["ptx"]
    assert "tf32" in fast.asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru", "layernorm_lstm"])
def test_cell_of_128_fits_an_h100_in_tf32(name, build, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    for compiled in build(*zoo_case(name, 128, [2, 1], torch.float32)):
        assert compiled.metadata.shared <= SHARED_BYTES
        assert "tf32" in compiled.asm["ptx"]


def assert_stepwise_kernels_fit(kernels, name, folder):
    assert kernels
    for compiled in kernels:
        shared, (registers, spilled) = compiled.metadata.shared, resources(compiled, folder)
        print(f"{name} {compiled.name}: {shared=} {registers=} {spilled=}")
        assert not compiled.name.endswith("loop")
        assert shared <= 48 * 1024  # which every card has
        assert spilled <= _MOST_SPILLED_BYTES


def test_lstm_of_1024_is_one_kernel_each_way_with_128_bit_loads(build, tmp_path):
    forward, backward = build(*zoo_case("lstm", 1024, [2, 1], torch.float32))
    assert_stepwise_kernels_fit([forward, backward], "lstm", tmp_path)
    for compiled in (forward, backward):
        assert set(re.findall(r"ld\.global[.\w]*", compiled.asm["ptx"])) == {"ld.global.v4.b32"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CELLS)
def test_zoo_cell_compiles_stepwise(name, dtype, build, tmp_path, monkeypatch):
    monkeypatch.setenv("UNPADDED_TRITON_FORM", "stepwise")
    keep_half_precision(monkeypatch)
    assert_stepwise_kernels_fit(build(*zoo_case(name, 520, [2, 1], dtype)), name, tmp_path)


@pytest.mark.parametrize("form", ["auto", pytest.param("stepwise", marks=pytest.mark.slow)])
def test_every_kind_of_operation_compiles_in_float64(form, build, monkeypatch):
    monkeypatch.setenv("UNPADDED_TRITON_FORM", form)
    counts = [len(shapes) for _, *shapes in UPDATES.values()]

    def step(x, h, *weights):
        remaining = iter(weights)
        for (update, *_), count in zip(UPDATES.values(), counts, strict=True):
            h = update(x, h, *[next(remaining) for _ in range(count)])
        return None, h

    cell = Step(step, *[shape for _, *shapes in UPDATES.values() for shape in shapes])
    with torch.no_grad():
        kernels = build(cell, ragged(12), randn(10, 12))
    assert max(compiled.metadata.shared for compiled in kernels) <= SHARED_BYTES


def test_libdevice_has_each_function_that_torch_stands_in_for_in_the_interpreter(build):
    def step(x, h):
        for op in LIBDEVICE:
            others = [x] if op in ("pow", "hypot", "atan2", "fmod", "copysign") else []
            h = getattr(torch, op)(h, *others)
        return None, h

    with torch.no_grad():
        (compiled,) = build(step, torch.rand(2, 2, 4), torch.rand(2, 4))
    called = set(re.findall(r'"__nv_(\w+)f"', compiled.asm["ttir"]))
    assert called == set(LIBDEVICE.values())
