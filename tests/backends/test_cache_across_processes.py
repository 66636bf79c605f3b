"""A kernel that one process compiled is found by the next, which needs its text to be the same."""

import os
import subprocess
import sys
from pathlib import Path

from backends.harness import cell_and_inputs, forget_plans, train_natively
from benchmarks.cells import GRUD
from unpadded.backends.cpu import jit

# No other test has these sizes, so the kernels can only come from that process.
OTHER_PROCESS = """
from backends.harness import cell_and_inputs, train_natively
from benchmarks.cells import GRUD
train_natively(*cell_and_inputs(GRUD, 2, 11, [5, 1, 2]))
"""


def test_another_process_with_another_batch_fills_the_cache_for_this_one(monkeypatch):
    command, tests = [sys.executable, "-c", OTHER_PROCESS], Path(__file__).parents[1]
    environment = os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": str(tests.parent)}
    subprocess.run(command, cwd=tests, env=environment, check=True)

    optimized, compiled = jit.optimized, []
    monkeypatch.setattr(jit, "optimized", lambda *args: compiled.append(args) or optimized(*args))
    forget_plans(monkeypatch)
    results = train_natively(*cell_and_inputs(GRUD, 2, 11, [2, 6]))
    assert not compiled
    assert all(tensor.isfinite().all() for tensor in results.values())
