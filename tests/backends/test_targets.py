"""Code for processors other than this one: as assembly, and run here with their shapes."""

import re

import pytest
import torch

import unpadded as up
from backends.harness import (
    TARGETS,
    cell_and_inputs,
    forget_plans,
    generate_for,
    shaped_like,
    train_natively,
)
from benchmarks.cells import LSTM, CRFForward, LayerNormLSTM
from reference import LENGTHS, assert_matches_reference
from unpadded.backends.cpu import jit, native
from unpadded.backends.cpu.codegen import POINTER, TYPES, Module
from unpadded.backends.cpu.runtime.gemm import emit_gemm
from unpadded.backends.cpu.runtime.pack import emit_pack
from unpadded.backends.cpu.target import host

# An instruction that adds to a whole vector of sums. The group is the register that holds them.
ACCUMULATES = {
    "avx512": r"vfmadd\d+ps\s.*%(zmm\d+)$",
    "avx2": r"vfmadd\d+ps\s.*%(ymm\d+)$",
    "sse2": r"\baddps\s.*%(xmm\d+)$",
    "neon": r"fmla\s+(v\d+)\.4s",
}
MULTIPLIES = r"vfmadd|mulps|fmla"
SPILLS = r"mm\d+, \S*\(%r[sb]p\)|\bst[rp]\s+q\d.*\[sp"
# The widest tile for each number of rows, in panels of two vectors, whose sums fill at most three
# quarters of the registers.
WITH_16_REGISTERS = {1: 6, 2: 2, 3: 2, 4: 1, 5: 1, 6: 1}
WITH_32_REGISTERS = {1: 6, 2: 4, 3: 4, 4: 2, 5: 2, 6: 2}
TILES = {
    "avx512": WITH_32_REGISTERS,
    "avx2": WITH_16_REGISTERS,
    "sse2": WITH_16_REGISTERS,
    "neon": WITH_32_REGISTERS,
}
DIVIDES = {
    "avx512": r"vdivps\s.*%zmm",
    "avx2": r"vdivps\s.*%ymm",
    "sse2": r"\bdivps\s",
    "neon": r"fdiv\s+v\d+\.4s",
}
# The rest of the suite covers this processor's own.
OTHER_WIDTHS = [name for name in TARGETS if TARGETS[name].vector_bits != host().vector_bits]


@pytest.fixture
def emitted(monkeypatch):
    """The plan and the target of every kernel that is emitted."""
    emit, seen = native.emit_kernel, []
    monkeypatch.setattr(native, "emit_kernel", lambda *args: seen.append(args) or emit(*args))
    return seen


@pytest.mark.parametrize("name", TARGETS)
def test_each_processor_has_its_own_tiles_and_sums_them_in_registers(name):
    module = Module(TARGETS[name])
    emit_gemm(module, TYPES[torch.float32])
    emit_pack(module, TYPES[torch.float32])
    assembly = jit.assembly(str(module), TARGETS[name])
    found = re.findall(r"^gemm_(\d)x(\d)_float:(.*?)^\.Lfunc_end", assembly, re.M | re.S)
    tiles = {(int(rows), int(panels)): code for rows, panels, code in found}
    assert dict(sorted(tiles)) == TILES[name]
    for rows, panels in TILES[name].items():
        registers = set(re.findall(ACCUMULATES[name], tiles[rows, panels], re.M))
        assert len(registers) >= rows * panels * 2
        loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\1$", tiles[rows, panels], re.M | re.S)
        summing = [loop for _, loop in loops if re.search(MULTIPLIES, loop)]
        assert summing
        # With no fused multiply-add, a product takes a register that the widest tiles cannot spare.
        assert name == "sse2" or not any(re.search(SPILLS, loop) for loop in summing)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_spilled_vectors_are_aligned(name):
    module = Module(TARGETS[name])
    f, vector = module.function("crowded", POINTER), TYPES[torch.float32].times(16)
    addresses = [f.args[0] + 64 * at for at in range(40)]
    squares = [value * value for value in (address.load(vector) for address in addresses)]
    f.barrier()
    for address, square in zip(addresses, reversed(squares), strict=True):
        address.store(square)
    assembly = jit.assembly(str(module), TARGETS[name])
    assert set(re.findall(rf"(\w+)\s+%[yz](?:{SPILLS})", assembly)) == {"vmovaps"}


@pytest.mark.parametrize("name", TARGETS)
def test_a_kernel_is_emitted_in_each_processors_vectors(name, emitted, monkeypatch):
    forget_plans(monkeypatch)
    train_natively(*cell_and_inputs(LSTM, 8, 16, LENGTHS))
    forward, backward = (plan for plan, _ in emitted)
    for plan in (forward, backward):
        assembly = jit.assembly(native.emit_kernel(plan, TARGETS[name]), TARGETS[name])
        assert not re.search(r"\b(expf|tanhf)\b", assembly)
        assert plan is backward or re.search(DIVIDES[name], assembly)


@pytest.mark.parametrize("name", OTHER_WIDTHS)
@pytest.mark.parametrize("cell_type", [LayerNormLSTM, CRFForward])
def test_other_processors_shapes_give_the_right_results(name, cell_type, emitted, monkeypatch):
    generate_for(monkeypatch, name)
    # 19 leaves a part of a vector over at every width.
    assert_matches_reference(*cell_and_inputs(cell_type, 5, 19, LENGTHS), backend="native")
    assert [type(target) for _, target in emitted] == [type(shaped_like(name))] * 2


@pytest.mark.parametrize("name", OTHER_WIDTHS)
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_other_processors_shapes_give_the_same_narrow_products(name, precision, monkeypatch):
    if TARGETS[name].vector_bits > host().vector_bits:
        pytest.skip("LLVM does not split a dot-product instruction")
    linear, x = torch.nn.Linear(37, 70), torch.randn(9, 37)
    compiled = up.compile(lambda x, _: (linear(x), None), x, None)
    wanted = up.scan(compiled.freeze(precision), x[None], None, backend="torch")[0][0]
    generate_for(monkeypatch, name)
    torch.testing.assert_close(compiled.freeze(precision)(x, None)[0], wanted)
