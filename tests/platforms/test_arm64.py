"""What only an arm64 processor can show. `make test-arm` runs these under an emulator."""

import math

import pytest
import torch
from numpy._core._multiarray_umath import __cpu_features__ as numpys_features

import unpadded as up
from unpadded.backends.cpu import jit
from unpadded.backends.cpu.codegen import INT8, Module
from unpadded.backends.cpu.runtime.gemm import emit_gemm
from unpadded.backends.cpu.target import host

pytestmark = pytest.mark.skipif(
    not (host().is_arm64 and "linux" in host().triple), reason="needs arm64 Linux"
)


def test_int8_uses_the_dot_product_instruction_if_the_processor_has_it():
    module = Module(host())
    emit_gemm(module, INT8)
    assert ("sdot" in jit.assembly(str(module), host())) == numpys_features["ASIMDDP"]


def test_a_denormal_operand_counts_as_zero():
    def step(x, _):
        return (x * 1e30, x > 0, x.log(), x.sqrt()), None

    ys, _ = up.scan(step, torch.full((1, 1, 1), 1e-40), None, backend="native")
    assert [y.item() for y in ys] == [0, False, -math.inf, 0]
