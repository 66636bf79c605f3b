"""What kernels need from the system: functions of its C library, and torch's thread pool."""

import re

import pytest
import torch

from unpadded._torch import parallel_for_address
from unpadded.backends.cpu import jit
from unpadded.backends.cpu.codegen import POINTER, TYPES, Module
from unpadded.backends.cpu.codegen.elementwise import INSTRUCTIONS
from unpadded.backends.cpu.target import Target
from unpadded.compiler.ir.maps import TRANSCENDENTAL

BINARY = {"pow", "hypot", "atan2", "fmod", "copysign", "maximum", "minimum"}
ON_FLOATS = {*TRANSCENDENTAL, *BINARY, "sqrt", "abs", "floor", "ceil", "trunc", "round"}
# From the export table of ucrtbase.dll for x86-64. Its headers define `hypotf`, `fabsf` and
# `ldexpf` inline, and it has no `roundeven` or `sincos`.
_IN_BOTH_WIDTHS = """acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp exp2 floor
    fma fmod lgamma log log10 log2 nearbyint pow rint sin sinh sqrt tan tanh trunc"""
IN_WINDOWS = {name + suffix for name in _IN_BOTH_WIDTHS.split() for suffix in ("", "f")}
IN_WINDOWS |= {"hypot", "_hypot", "_hypotf"}


@pytest.mark.parametrize(("cpu", "features"), [("x86-64", "+sse2"), ("haswell", "+avx,+avx2")])
def test_code_for_windows_calls_only_what_its_c_library_exports(cpu, features):
    module = Module(target := Target("x86_64-pc-windows-msvc", cpu, features))
    for dtype in (torch.float32, torch.float64):
        for name in ON_FLOATS:
            f = module.function(f"map_{name}{dtype.itemsize}", POINTER, POINTER)
            operands = [at.load(TYPES[dtype].times(2)) for at in f.args[: 1 + (name in BINARY)]]
            f.args[0].store(INSTRUCTIONS[name](*operands))
    # Windows has the large code model, in which a callee's address is loaded first.
    loaded = re.findall(r"movabsq\s+\$([a-z_]\w*)", jit.assembly(str(module), target))
    called = {name for name in loaded if not name.startswith(("__real", "__xmm", "__ymm"))}
    assert {"atan2f", "lgamma"} <= called
    assert called - IN_WINDOWS == set()


def test_torchs_library_is_found_when_it_is_not_in_torchs_folder(monkeypatch, tmp_path):
    usual = parallel_for_address()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert parallel_for_address.__wrapped__() == usual
