"""The runs for older x86 processors are the right ones, and use those processors' instructions."""

import re

import pytest
import torch

from backends.harness import ARM, X86
from platforms.older_x86 import PROCESSOR_OF, reason_to_skip
from unpadded.backends.cpu import jit
from unpadded.backends.cpu.codegen import TYPES, Module
from unpadded.backends.cpu.runtime.pack import emit_pack
from unpadded.backends.cpu.target import Target, host


@pytest.mark.parametrize(
    ("triple", "features", "wanted"),
    [
        (X86, "+sse2,+ssse3,+avx,+avx2,+avx512f,+avx512bw", ["avx2", "sse2"]),
        (X86, "+sse2,+ssse3,+avx,+avx2,+avxvnni,-avx512f", ["avx2", "sse2"]),
        (X86, "+sse2,+ssse3,+avx,+avx2,+sha,-avx512f", ["sse2"]),
        (X86, "+sse2,+ssse3,+avx,-avx2", ["sse2"]),
        (X86, "+sse2,-ssse3", []),
        (ARM, "+neon", []),
    ],
)
def test_a_machine_runs_the_sets_below_its_own(triple, features, wanted):
    machine = Target(triple, "generic", features)
    assert [isa for isa in PROCESSOR_OF if not reason_to_skip(isa, machine)] == wanted


def test_code_has_the_registers_of_the_set_that_was_asked_for(pytestconfig):
    if not (isa := pytestconfig.getoption("isa")):
        pytest.skip("needs --isa")
    module = Module(host())
    emit_pack(module, TYPES[torch.float32])
    widest = max(re.findall(r"%([xyz]mm)\d", jit.assembly(str(module), host())))
    assert widest == {"avx2": "ymm", "sse2": "xmm"}[isa]
