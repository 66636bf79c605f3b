"""Threads, processes, signals, and a system that lets the library down."""

import contextlib
import multiprocessing
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import unpadded as up
from backends.harness import cell_and_inputs, needs_posix, threads, train_natively
from benchmarks.cells import LSTM
from reference import assert_close, assert_matches_reference, ragged, randn
from unpadded.backends.cpu import buffers, native
from unpadded.backends.cpu.kernel.frame import Status
from unpadded.compiler.record import rows
from unpadded.compiler.record.observer import Observer
from unpadded.steps import compiling

# Enough work to be shared among threads.
MANY = [*range(60), 0, 90]


def decay(x, h):
    return h, torch.tanh(h / 2 + x)


def unseen():
    """A step that no test has compiled or been warned of."""

    class Step:
        def __call__(self, x, h):
            return decay(x, h)

    return Step()


def check(step, backend="native"):
    assert_matches_reference(step, ragged(3), randn(10, 3), backend=backend)


def test_threads_share_one_compile_and_keep_their_own_results(compiles):
    step, start = unseen(), threading.Barrier(4)

    def work(count):
        xs, init = ragged(3, lengths=range(count)), randn(count, 3)
        start.wait()
        for _ in range(5):
            assert_matches_reference(step, xs, init, backend="native")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(3, 7)))
    assert len(compiles) == 1


@pytest.mark.parametrize("count", [1, 3])
def test_results_repeat_bit_for_bit(count):
    arguments = cell_and_inputs(LSTM, 35, 37, MANY)
    with threads(count):
        first, *others = (train_natively(*arguments) for _ in range(3))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


@pytest.mark.parametrize("is_recomputed", [False, True])
@pytest.mark.parametrize("counts", [(1, 3), (3, 1)])
def test_thread_count_may_change_between_forward_and_backward(counts, is_recomputed):
    cell, xs, init = cell_and_inputs(LSTM, 35, 37, MANY)

    def loss(backend):
        return up.scan(cell, xs, init, backend=backend)[0].values.square().sum()

    def gradients(value):
        return dict(enumerate(torch.autograd.grad(value, list(cell.parameters()))))

    with threads(counts[0]):
        value = checkpoint(loss, "native", use_reentrant=False) if is_recomputed else loss("native")
    with threads(counts[1]):
        actual = gradients(value)
    assert_close(actual, gradients(loss("eager")))


def totals(numbers):
    xs = torch.tensor(numbers)[:, None].expand(-1, 5000)
    return up.scan(lambda x, h: (None, h + x), xs, xs[:, 0], backend="native")[1].tolist()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_posix), "spawn"])
def test_dataloader_worker_may_scan(method, monkeypatch):
    # A spawned worker finds the function by importing this file.
    monkeypatch.syspath_prepend(__file__.rpartition("tests")[0])
    with threads(3):
        train_natively(*cell_and_inputs(LSTM, 35, 37, MANY))
        options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 300}
        loader = DataLoader([1, 2, 3], 2, collate_fn=totals, **options)
        assert list(loader) == [[5001, 10002], [15003]]


@needs_posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_fork_while_another_thread_compiles():
    is_held, is_forked = threading.Event(), threading.Event()

    def hold():
        with compiling.lock:
            is_held.set()
            is_forked.wait(0.3)

    def scan_in_child():
        torch.set_num_threads(1)
        up.scan(unseen(), ragged(3), randn(10, 3), backend="native")

    child = multiprocessing.get_context("fork").Process(target=scan_in_child, daemon=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        is_held.wait()
        child.start()
        is_forked.set()
    child.join(60)
    code = child.exitcode
    child.kill()
    assert code == 0


def test_ctrl_c_stops_a_long_scan_at_its_first_pause(monkeypatch):
    kernel_at, statuses, step = native.KERNEL, [], unseen()

    def interrupted(address):
        def run(frame):
            statuses.append(kernel(frame))
            if len(statuses) == 1:
                signal.raise_signal(signal.SIGINT)
            return statuses[-1]

        kernel = kernel_at(address)
        return run

    monkeypatch.setattr(native, "KERNEL", interrupted)
    xs, init = torch.ones(1, 5_000_000), torch.ones(1)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            up.scan(step, xs, init)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert statuses == [Status.PAUSED]
    assert_matches_reference(step, xs[:, :5], init, backend="native")


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_recording_that_is_cut_short_is_tried_again(error):
    errors = iter([error])

    def step(x, h):
        if pending := next(errors, None):
            raise pending
        return decay(x, h)

    with pytest.raises(error):
        up.scan(step, ragged(3), randn(10, 3))
    check(step)


def test_input_too_large_for_memory_raises():
    xs = torch.ones(1, 1, 3, dtype=torch.float64).expand(1, 2**44, 3)
    with pytest.raises((MemoryError, RuntimeError), match=r"(?i)allocate"):
        up.scan(decay, xs, randn(1, 3), backend="native")
    check(decay)


def test_failure_to_allocate_scratch_memory_raises(monkeypatch):
    take = buffers.take
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(buffers, "take", lambda nbytes: take(2**60))
        check(decay)
    check(decay)


def refuse(*_):
    raise OSError("no executable memory")


def without_llvmlite(patch):
    for name in [name for name in sys.modules if name.startswith("unpadded.backends.cpu")]:
        patch.delitem(sys.modules, name)
    patch.setitem(sys.modules, "llvmlite.binding", None)


@pytest.mark.parametrize(
    "spoil",
    [without_llvmlite, lambda patch: patch.setattr(native, "Library", refuse)],
    ids=["missing", "failing"],
)
def test_auto_uses_torch_ops_where_llvm_does_not_work(spoil, monkeypatch):
    step = unseen()
    spoil(monkeypatch)
    with pytest.warns(up.FallbackWarning, match="(?s)in torch ops.*on this system"):
        check(step, "auto")
    with pytest.raises(up.CompileError, match='backend="torch"'):
        check(step)


def test_auto_uses_torch_ops_for_a_backward_pass_that_cannot_be_native(monkeypatch):
    step = unseen()
    up.scan(step, ragged(3), randn(10, 3))
    monkeypatch.setattr(native, "Library", refuse)
    with pytest.warns(up.FallbackWarning, match="in torch ops"):
        check(step, "auto")
    with pytest.raises(up.CompileError):
        check(step)


def ctrl_c_that_is(outcome):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        if outcome == "made another error":
            raise RuntimeError("interrupted") from None


@pytest.mark.parametrize("outcome", ["swallowed", "made another error"])
@pytest.mark.parametrize("where", [(rows, "_check_dependence"), (native, "emit_kernel")])
def test_ctrl_c_during_a_compile_is_never_a_fallback(where, outcome, monkeypatch):
    step, original = unseen(), getattr(*where)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*where, lambda *args: ctrl_c_that_is(outcome) or original(*args))
            up.scan(step, ragged(3), randn(10, 3))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    check(step, "auto")


@contextlib.contextmanager
def in_the_background(work):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0005):
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
    running.result()


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
@pytest.mark.parametrize("branches", [False, True])
def test_compiling_erases_nothing_that_another_thread_writes(branches):
    shared, written = {"gain": 0.5, "log": []}, []

    def step(x, h):
        time.sleep(0.02)  # or a refusal may come before the other thread has had the GIL
        return h, (-h if branches and h.sum() > 0 else h * shared["gain"] + x)

    with in_the_background(lambda: written.append(shared["log"].append("line"))):
        backend = up.explain(step, ragged(3), randn(10, 3)).backend
    assert len(shared["log"]) == len(written) > 0
    assert backend == ("eager" if branches else "native")


def test_another_threads_random_numbers_are_not_taken_for_the_steps():
    with in_the_background(lambda: (random.random(), np.random.rand())):
        check(unseen())


@pytest.mark.parametrize("source", [random, np.random])
def test_step_that_draws_from_python_follows_its_seed(source):
    def run(backend):
        source.seed(0)
        return up.scan(step, torch.ones(1, 20), torch.zeros(1), backend=backend)

    def step(x, h):
        return h, (h + x if source.random() < 0.5 else -h)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", up.FallbackWarning)
        torch.testing.assert_close(run("auto"), run("eager"))


def test_ctrl_c_while_a_mode_is_entered_leaves_no_mode_on(monkeypatch):
    step, enter = unseen(), Observer.__enter__

    def __enter__(mode):
        enter(mode)
        signal.raise_signal(signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Observer, "__enter__", __enter__)
            up.scan(step, ragged(3), randn(10, 3))
    finally:
        signal.signal(signal.SIGINT, usual)
    check(step)
