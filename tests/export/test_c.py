"""The exported C functions, against the frozen step that they were made from."""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from backends.harness import Fences, cell_and_inputs, needs_posix, needs_x86
from benchmarks.cells import CELLS, LSTM
from reference import LENGTHS, first_tokens, map_leaves, ragged
from unpadded.backends.cpu.processors import PROCESSORS
from unpadded.backends.cpu.target import host
from unpadded.cli import main

pytestmark = [needs_posix, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]
# Apple's linker refuses undefined symbols unasked, and does not know the option.
ALL_DEFINED = ["-Wl,--no-undefined"] * (sys.platform != "darwin")
OK, BAD_OFFSETS, BAD_INDEX, DIVIDED_BY_ZERO, FAILED_CHECK = range(5)
PRECISIONS = ("float32", "bfloat16", "int8")


def run(folder, *command, **options):
    return subprocess.check_output(command, cwd=folder, **options)


def leaves(tree):
    found = []
    map_leaves(found.append, tree)
    return found


class Exported:
    """Calls the C functions with every array, and the workspace, against a page that faults."""

    def __init__(self, frozen, folder, cpu=None):
        frozen.export_c(folder, "cell", cpu)
        run(folder, "cc", "-shared", *ALL_DEFINED, "cell.o", "-lm", "-o", "cell.so")
        self.library, self.ys = ctypes.CDLL(folder / "cell.so"), frozen.runner.interface.ys
        self.library.cell_workspace_bytes.restype = ctypes.c_size_t

    def scan(self, xs, init, static=None, offsets=None, seed=()):
        offsets = leaves(xs)[0].offsets if offsets is None else torch.tensor(offsets)
        return self._call("scan", [offsets, *(x.values for x in leaves(xs))], init, static, seed)

    def step(self, x, state, static=None, seed=()):
        return self._call("step", leaves(x), state, static, seed)

    def _call(self, name, given, state, static, seed):
        fences, tokens, longest = Fences("end"), len(given[-1]), []
        sequences = len(given[0]) - (name == "scan")
        for leaf in leaves(static):
            given += [leaf.values, leaf.offsets] if isinstance(leaf, up.Ragged) else [leaf]
            longest += leaf.lengths.tolist() if isinstance(leaf, up.Ragged) else []
        sizes = map(ctypes.c_int64, (sequences, tokens, max(longest, default=0)))
        workspace = fences.empty([self.library.cell_workspace_bytes(*sizes)], torch.uint8)
        given, states = ([fences.copy(t.detach()) for t in p] for p in (given, leaves(state)))
        ys = [fences.empty((tokens, *y.features), y.dtype) for y in self.ys]
        addresses = [t.data_ptr() for t in (*given, *states, *ys)]
        arguments = map(ctypes.c_int64, (sequences, *addresses, *seed, workspace.data_ptr()))
        code = getattr(self.library, f"cell_{name}")(*arguments)
        assert fences.are_intact
        return code, ys, states


def test_complex_and_half_leaves_are_arrays_of_float(tmp_path):
    def step(x, h):
        return (x / 2).half(), h * 1j + x

    x, h = torch.randn(3, 2).half(), torch.randn(3, 2, dtype=torch.complex64)
    exported = Exported(up.compile(step, x, h).freeze(), tmp_path)
    exported.ys = [y.carrier for y in exported.ys]
    y, state = step(x, h)
    result = exported.step(x.float(), torch.stack([h.real, h.imag], 1))
    assert_same(result, (y.float(), torch.stack([state.real, state.imag], 1)))


def assert_same(result, wanted):
    ys = [y.values if isinstance(y, up.Ragged) else y for y in leaves(wanted[0])]
    torch.testing.assert_close(result, (OK, ys, leaves(wanted[1])), atol=2e-5, rtol=1e-4)


def frozen_cell(cell_type, precision="float32"):
    cell, xs, init = cell_and_inputs(cell_type, 13, 24, LENGTHS)
    return up.compile(cell, first_tokens(xs, init), init).freeze(precision), xs, init


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[pytest.mark.slow] * ((row + column) % 3 > 0))
        for row, name in enumerate(CELLS)
        for column, precision in enumerate(PRECISIONS)
    ],
)
def test_every_cell_scans_and_steps(name, precision, tmp_path):
    frozen, xs, init = frozen_cell(CELLS[name], precision)
    exported, x = Exported(frozen, tmp_path), first_tokens(xs, init)
    assert_same(exported.scan(xs, init), up.scan(frozen, xs, init))
    for _ in range(2):
        assert_same(exported.step(x, init), frozen(x, init))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_work_on_statics_is_done_in_c_too(precision, tmp_path):
    key, mix, table = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)

    def step(x, h, static):
        keys, values, speaker = static
        weights = (key(keys).tanh() * (h + x).unsqueeze(1)).sum(2, keepdim=True).softmax(1)
        h = (weights * values).sum(1) + mix(values.amax(1) + table[speaker]) + keys.mean(1)
        return h.sum(1), h.tanh()

    lengths = [1, 2, 70, 3, 1, 4, 2, 9, 1, 5]
    xs, keys, values = (
        ragged(8, lengths=n, dtype=torch.float32) for n in (LENGTHS, *[lengths] * 2)
    )
    init, static = torch.randn(10, 8), (keys, values, torch.randint(4, (10,)))
    frozen = up.compile(step, init, init, static).freeze(precision)
    exported = Exported(frozen, tmp_path)
    assert_same(exported.step(init, init, static), frozen(init, init, static))
    static[2][1] = 99  # of an empty sequence
    assert_same(exported.scan(xs, init, static), up.scan(frozen, xs, init, static=static))
    static[2][0] = 99
    assert exported.scan(xs, init, static)[0] == BAD_INDEX
    other, gap = (ragged(8, lengths=n, dtype=torch.float32) for n in (lengths[::-1], [0] + [2] * 9))
    for pair in ((keys, other), (gap, gap)):
        assert exported.scan(xs, init, (*pair, static[2]))[0] == BAD_OFFSETS


def test_noise_follows_the_seed(tmp_path):
    ones = torch.ones(200, 50)
    frozen = up.compile(lambda x, _: (F.dropout(x, 0.25), None), ones, None).freeze()
    exported = Exported(frozen, tmp_path)
    once, again, other = (exported.step(ones, None, seed=[seed])[1][0] == 0 for seed in (1, 1, 2))
    assert torch.equal(once, again) and once.float().mean() == pytest.approx(0.25, abs=0.02)
    for a, b in ((once, other), (once[1:], other[:-1]), (once[1:], once[:-1])):
        assert (a & b).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_faults_are_codes(tmp_path):
    table, eye = torch.randn(5, 3), torch.eye(2)[None]

    def step(token, state):
        return (table[token], 7 // (token - 3), token > 1), state.inverse()

    exported = Exported(up.compile(step, torch.tensor([0]), eye).freeze(), tmp_path)
    cases = [(1, 1, OK), (5, 1, BAD_INDEX), (-6, 1, BAD_INDEX), (2**62, 1, BAD_INDEX)]
    for token, scale, code in [*cases, (3, 1, DIVIDED_BY_ZERO), (1, 0, FAILED_CHECK)]:
        assert exported.step(torch.tensor([token]), scale * eye)[0] == code
        assert exported.scan(up.Ragged.from_list([[0, token, 1]]), scale * eye)[0] == code
    xs, init = up.Ragged.from_list([[0, 1], [2]]), 2 * eye.repeat(2, 1, 1)
    for offsets in ([1, 2, 3], [0, 99, 3], [0, -1, 3], [0, 2, -3], [0, 2, 2**62]):
        code, ys, states = exported.scan(xs, init, offsets=offsets)
        assert code == BAD_OFFSETS and ys[0].isnan().all() and torch.equal(states[0], init)
    assert exported.scan(xs, init, offsets=[0, 0, 0])[0] == OK
    for sizes in ((-1, 1), (1, 2**31 + 1)):
        assert exported.library.cell_workspace_bytes(*map(ctypes.c_int64, sizes)) == 2**64 - 1


def test_denormal_results_are_flushed_and_the_callers_mode_is_kept(tmp_path):
    tiny = torch.full((1, 3), 1e-20)
    exported = Exported(up.compile(lambda x, h: (None, h * x), tiny, tiny).freeze(), tmp_path)
    xs = up.Ragged.from_lengths(tiny, [1])
    for code, _, (state,) in (exported.step(tiny, tiny), exported.scan(xs, tiny)):
        assert code == OK and not state.view(torch.int32).any()
    assert (tiny * tiny).view(torch.int32).all()


@needs_x86
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "alderlake"])
def test_each_x86_family_gives_the_same_results(cpu, precision, tmp_path):
    frozen, xs, init = frozen_cell(LSTM, precision)
    exported = Exported(frozen, tmp_path, cpu)
    if not all(host().has(feature[1:]) for feature in PROCESSORS[cpu][1].split(",")):
        pytest.skip("it links, but this processor cannot run it")
    assert_same(exported.scan(xs, init), up.scan(frozen, xs, init))


@pytest.mark.skipif(not host().is_arm64, reason="needs an arm64 processor")
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_the_oldest_arm_family_gives_the_same_results(precision, tmp_path):
    frozen, xs, init = frozen_cell(LSTM, precision)
    assert_same(Exported(frozen, tmp_path, "cortex-a53").scan(xs, init), up.scan(frozen, xs, init))


PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "first.h"
#include "second.h"
int main(void) {
    const int64_t offsets[] = {0, 9, 9, 14};
    static float x[14 * 13], y[2][14 * 24], state[4][3 * 24];
    char *workspace = (char *) malloc(first_workspace_bytes(3, 14) + second_workspace_bytes(3, 14));
    if (fread(x, sizeof x, 1, stdin) != 1) return 9;
    if (first_scan(3, offsets, x, state[0], state[1], y[0], workspace) != first_OK) return 1;
    if (second_scan(3, offsets, x, state[2], state[3], y[1], workspace + 1)) return 2;
    return fwrite(y, sizeof y, 1, stdout) != 1;
}
"""
STRICTLY = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
ARM = ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]


@pytest.mark.parametrize(
    ("cpu", "compiler", "emulator"),
    [
        (None, ["cc", "-std=c99"], []),
        (None, ["c++"], []),
        ("cortex-a53", *ARM),
        ("neoverse-n1", *ARM),
    ],
)
@pytest.mark.slow
def test_two_exports_link_into_one_program(cpu, compiler, emulator, tmp_path):
    if not all(map(shutil.which, [compiler[0], *emulator])):
        pytest.skip(f"needs {compiler[0]} {' '.join(emulator)}")
    steps = {"first": frozen_cell(LSTM, "int8")[0], "second": frozen_cell(LSTM, "bfloat16")[0]}
    for name, step in steps.items():
        step.export_c(tmp_path, name, cpu)
    (tmp_path / "main.c").write_text(PROGRAM)
    run(tmp_path, *compiler, *STRICTLY, "main.c", "first.o", "second.o", "-lm", "-o", "main")
    xs, init = ragged(13, lengths=[9, 0, 5], dtype=torch.float32).detach(), torch.zeros(3, 24)
    printed = run(tmp_path, *emulator, "./main", input=xs.values.numpy().tobytes())
    wanted = torch.cat([up.scan(step, xs, (init, init))[0].values for step in steps.values()])
    np.testing.assert_allclose(np.frombuffer(printed, np.float32), wanted.flatten(), atol=2e-5)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="reads ELF with nm")
def test_every_symbol_starts_with_the_name_and_nothing_is_allocated(tmp_path):
    frozen_cell(LSTM)[0].export_c(tmp_path, "cell")
    symbols = re.findall(r"(?m)(\w) ([^.]\S*)$", run(tmp_path, "nm", "cell.o", text=True))
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memset"}
    assert all(name.startswith("cell_") for kind, name in symbols if kind != "U")
    public = {name for kind, name in symbols if kind == "T"}
    assert public == {"cell_scan", "cell_step", "cell_workspace_bytes"}


def test_the_header_gives_shapes_and_keeps_the_users_text_as_text(tmp_path):
    keys = ["h", "*/ oops /*", "a\nb??/", "\\", "é", "offsets", 3]

    def step(x, state):
        return x.long(), state

    step.__qualname__ = "*/\n#error name"
    state = {key: torch.zeros(1, 2, 3) for key in keys}
    up.compile(step, torch.zeros(1, 5).double(), state).freeze().export_c(tmp_path / "new", "cell")
    run(tmp_path, "cc", "-std=c99", *STRICTLY, "-fsyntax-only", "new/cell.h")
    text = " ".join((tmp_path / "new" / "cell.h").read_text().split())
    assert 'state0_h float32[sequences, 2, 3] state["h"], updated in place' in text
    assert "const double *x," in text and "y int64[tokens, 5] written" in text


@pytest.mark.parametrize("name", ["", "2fast", "my-cell", "../cell", "é", "int", "a\n"])
def test_a_name_that_is_no_identifier_is_refused(name, tmp_path):
    frozen = up.compile(lambda x, h: (h, x), *torch.ones(2, 1, 1)).freeze()
    with pytest.raises(ValueError, match="must be a C identifier"):
        frozen.export_c(tmp_path, name)
    assert not [*tmp_path.iterdir()]


def test_the_example_streams_the_step_of_the_docs(tmp_path):
    frozen = up.compile(
        up.nn.LayerNormGRUCell(16, 64), torch.ones(1, 16), torch.ones(1, 64)
    ).freeze()
    frozen.export_c(tmp_path, "cell")
    source = Path(__file__).parents[2] / "examples" / "stream.c"
    run(tmp_path, "cc", *STRICTLY, "-I.", source, "cell.o", "-lm", "-o", "stream")
    xs = (torch.arange(100_000)[:, None] + torch.arange(16)) % 5 - 2.0
    wanted = up.scan(frozen, xs[None], torch.zeros(1, 64))[0][0, -1, 0]
    assert float(run(tmp_path, "./stream").split()[2][:-1]) == pytest.approx(wanted, abs=1e-4)


def test_the_command_exports_a_saved_step(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    up.compile(lambda x, h: (h, x + h), *torch.ones(2, 1, 1)).freeze().save("total.step")
    assert main(["export", "total.step"]) == 0
    assert main(["export", "total.step", "--folder=arm", "--name=sum", "--cpu=cortex-a53"]) == 0
    assert (tmp_path / "total.o").exists() and "aarch64" in (tmp_path / "arm/sum.h").read_text()
    for arguments, cause in [
        (["total.step", "--cpu", "z80"], "x86-64-v3"),
        (["total.step", "--folder", "total.h"], "total.h"),
        (["total.h"], "total.h cannot be loaded"),
        (["absent.step"], "No such file"),
    ]:
        assert main(["export", *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
