"""The hardware and the versions that were measured."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.report.table import Row, Table
from benchmarks.timing import Effort
from unpadded.backends.cpu.target import host

_PACKAGES = ("unpadded", "torch", "llvmlite", "numpy", "jax", "onnxruntime")


def describe(effort: Effort) -> Table:
    facts = {
        "Processor": _processor(),
        "Vector width": f"{host().vector_bits} bits",
        "Logical cores": str(os.cpu_count()),
        "Torch's threads": str(torch.get_num_threads()),
        "System": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
    }
    return Table(["Part", "Found"], [Row(name, [fact]) for name, fact in facts.items()])


def caption(effort: Effort) -> str:
    """Goes under every table, since sections can be measured at different times and places."""
    return (
        f"{_processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"seed {effort.first_seed}, {date.today()}."
    )


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    return f"{found[1] if found else platform.machine()} ({host().cpu})"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


@contextmanager
def threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
