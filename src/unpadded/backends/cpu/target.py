"""The processor that code is generated for."""

from __future__ import annotations

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512f") else 256 if self.has("avx") else 128

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bits < 512 else 32

    def lanes(self, itemsize: int) -> int:
        return self.vector_bits // (8 * itemsize)


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every system, and then the CPU's name implies them
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
