"""Around a kernel: pausing, the floating-point mode, and the bounds of its memory."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import unpadded as up
from backends.harness import (
    Fences,
    cell_and_inputs,
    forget_plans,
    needs_posix,
    threads,
    train_natively,
)
from benchmarks.cells import GRUD, LSTM, DeltaNet, ElmanLM, LayerNormLSTM
from reference import assert_close, assert_matches_reference, ragged
from unpadded.backends.cpu import buffers, launch, native
from unpadded.backends.cpu.kernel import phases
from unpadded.backends.cpu.kernel.frame import Status
from unpadded.backends.cpu.plan import fusion

# Enough work to be shared among threads: by sequences, and by the columns of each product.
BATCHES = {"many sequences": [*range(60), 0, 200], "one sequence": [700]}
DENORMAL = 1e-40


@pytest.fixture
def statuses(monkeypatch):
    """What each call of a kernel returns, for kernels that are compiled from here on."""
    kernel_at, seen = native.KERNEL, []

    def watched(address):
        run = kernel_at(address)
        return lambda frame: seen.append(run(frame)) or seen[-1]

    monkeypatch.setattr(native, "KERNEL", watched)
    forget_plans(monkeypatch)
    return seen


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("batch", BATCHES)
def test_pausing_after_every_tile_changes_no_bit(batch, count, statuses, monkeypatch):
    arguments = cell_and_inputs(LSTM, 35, 37, BATCHES[batch])
    with threads(count):
        straight = train_natively(*arguments)
        assert statuses == [Status.DONE] * 2
        statuses.clear()
        monkeypatch.setattr(native, "_WORK_BETWEEN_PAUSES", 1)
        forget_plans(monkeypatch)
        paused = train_natively(*arguments)
    assert statuses.count(Status.DONE) == 2
    assert statuses[0] == statuses[-2] == Status.PAUSED
    assert [name for name in straight if not torch.equal(straight[name], paused[name])] == []


def flushed_products():
    """How many of a product's denormal results become zero. It is shared among all the threads."""
    products = torch.full([2**19], DENORMAL * 1e20) * 1e-20
    return int((products.view(torch.int32) == 0).sum())


def test_a_kernel_flushes_denormal_results():
    xs, init = torch.full((1, 1, 3), 1e-20), torch.full((1, 3), DENORMAL * 1e20)
    eager, compiled = (
        up.scan(lambda x, h: (None, h * x), xs, init, backend=backend)[1]
        for backend in ("eager", "native")
    )
    assert eager.all()
    assert not compiled.any()


@pytest.mark.parametrize("batch", BATCHES)
def test_no_thread_is_left_flushing(batch):
    cell, xs, init = cell_and_inputs(LSTM, 35, 37, BATCHES[batch])

    def scan_and_probe():
        up.scan(cell, xs, init, backend="native")
        return flushed_products()

    with threads(3):
        assert scan_and_probe() == 0
        # A new thread has no workers yet. They are started by the kernel, and inherit its mode.
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(scan_and_probe).result() == 0


def test_a_failed_kernel_does_not_leave_flushing_on():
    cell, xs, init = cell_and_inputs(ElmanLM, 5, 7, [9, 4])
    train_natively(cell, xs, init)
    xs.values[-1] = cell.vocab_size
    with pytest.raises(IndexError):
        up.scan(cell, xs, init, backend="native")
    assert flushed_products() == 0


def test_a_caller_who_flushes_still_does_afterwards():
    arguments = cell_and_inputs(LSTM, 35, 37, [9, 4])
    train_natively(*arguments)
    with threads(1):
        torch.set_flush_denormal(True)
        try:
            train_natively(*arguments)
            flushed = flushed_products()
        finally:
            torch.set_flush_denormal(False)
    assert flushed == 2**19


def fence_in(monkeypatch, fences):
    """Puts a kernel's inputs, results, saved values and workspace between guard pages."""
    call = native.NativeLoop.__call__

    def take(nbytes):
        memory = fences.take(nbytes)
        return buffers.Buffer(memory, memory.ctypes.data, nbytes)

    def empty(shape, strides, dtype):
        return fences.empty(shape, dtype)

    def fenced(loop, batch, inputs, *others):
        inputs = [fences.copy(tensor) for tensor in inputs]
        with monkeypatch.context() as patch:
            patch.setattr(launch, "empty_on_cpu", empty)
            return call(loop, batch, inputs, *others)

    monkeypatch.setattr(native.NativeLoop, "__call__", fenced)
    monkeypatch.setattr(buffers, "take", take)
    monkeypatch.setattr(buffers, "_LEAST_LENT_BYTES", 0)
    monkeypatch.setattr(buffers, "give_back", lambda buffer: None)


@needs_posix
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(
    ("cell_type", "sizes"),
    [(LSTM, (35, 37)), (LSTM, (16, 32)), (ElmanLM, (5, 7)), (GRUD, (3, 4)), (DeltaNet, (3, 8))],
)
def test_a_kernel_stays_inside_its_memory_and_reads_none_unwritten(
    cell_type, sizes, side, monkeypatch
):
    for lengths in ([1], [0, 3, 0], *BATCHES.values()):
        arguments, fences = cell_and_inputs(cell_type, *sizes, lengths), Fences(side)
        with threads(3), monkeypatch.context() as patch:
            expected = train_natively(*arguments)
            fence_in(patch, fences)
            actual = train_natively(*arguments)
        assert fences and fences.are_intact
        assert all(tensor.isfinite().all() for tensor in actual.values())
        assert_close(actual, expected)


def test_a_step_that_is_cut_into_many_tasks_gives_the_same_results(monkeypatch):
    for module in (fusion, phases):
        monkeypatch.setattr(module, "MOST_STATEMENTS", 3)
    forget_plans(monkeypatch)
    cell, memory = LayerNormLSTM(5, 5).double(), ragged(5, lengths=range(1, 11))

    def step(x, state, memory):
        return cell(x + ((memory * state[0][:, None]).softmax(1) * memory).sum(1), state)

    options = {"static": memory, "weights": dict(cell.named_parameters()), "backend": "native"}
    assert_matches_reference(step, ragged(5), cell.init_state(10, torch.float64), **options)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_a_large_result_asks_for_huge_pages():
    # So large that the C library maps it afresh, with no advice left from an earlier use.
    xs = torch.ones(1, 2**11, 2**13)
    ys, _ = up.scan(lambda x, _: (x + 1, None), xs, None, backend="native")
    middle, maps = ys[0, 2**10].data_ptr(), Path("/proc/self/smaps").read_text()
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.M | re.S)
    (flags,) = (flags for start, stop, flags in areas if int(start, 16) <= middle < int(stop, 16))
    assert "hg" in flags.split()
    assert (ys == 2).all()


@pytest.mark.parametrize("odd_row", [None, 0, 1, 12])
@pytest.mark.parametrize("odd_column", [0, 36])
def test_sequences_share_a_product_only_from_the_very_same_state(odd_row, odd_column):
    cell, xs, _ = cell_and_inputs(LSTM, 5, 37, [4] * 13, torch.float64)
    h, c = torch.randn(2, 1, 37, dtype=torch.float64).repeat(1, 13, 1)
    if odd_row is not None:
        h[odd_row, odd_column] += 1
    assert_matches_reference(cell, xs, (h.requires_grad_(), c), backend="native")


def test_a_shared_product_of_zeros_keeps_a_weight_that_is_not_a_number():
    cell, xs, init = cell_and_inputs(LSTM, 5, 8, [1] * 60)
    cell.hh.weight.data[3, 0] = torch.inf
    ys = up.scan(cell, xs, init, backend="native")[0].values
    assert torch.equal(ys.isnan(), (torch.arange(8) == 3).expand(60, 8))
