"""Runs the tests of `core.txt` with code generated for each x86 instruction set below this one's.

The sets run side by side, each as `pytest --isa NAME`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from unpadded.backends.cpu.processors import PROCESSORS, target_named
from unpadded.backends.cpu.target import host

HERE = Path(__file__).parent
PROCESSOR_OF = {"avx2": "haswell", "sse2": "x86-64"}
# The features that choose among our own instructions.
FEATURES = {feature[1:] for _, listed in PROCESSORS.values() for feature in listed.split(",")}


def features_of(target):
    return {feature for feature in FEATURES - {"sse2"} if target.has(feature)}


def can_run(isa, machine):
    return machine.is_x86 and features_of(target_named(PROCESSOR_OF[isa])) <= features_of(machine)


def reason_to_skip(isa, machine):
    if not can_run(isa, machine):
        return "this processor cannot run it"
    if features_of(target_named(PROCESSOR_OF[isa])) == features_of(machine):
        return "it is this processor's own, which the other tests cover"
    return None


def generate_for(isa):
    """For the rest of this process, which must have compiled nothing yet."""
    if not can_run(isa, host()):
        raise pytest.UsageError(f"This processor cannot run {isa}.")
    target = target_named(PROCESSOR_OF[isa])
    features = llvm.FeatureMap.fromkeys(features_of(target) | {"sse2"}, True)
    llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: target.cpu, lambda: features
    host.cache_clear()


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for isa in PROCESSOR_OF:
            if reason := reason_to_skip(isa, host()):
                print(f"{isa}: skipped, since {reason}")
                continue
            command = [sys.executable, "-m", "pytest", "-q", f"--isa={isa}", f"@{HERE}/core.txt"]
            with Path(folder, isa).open("wb") as log:
                runs[isa] = subprocess.Popen(command, cwd=HERE.parents[1], stdout=log, stderr=log)
        for isa, process in runs.items():
            process.wait()
            print(f"{isa}:\n{Path(folder, isa).read_text(errors='replace')}", end="")
    return int(any(process.returncode for process in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
