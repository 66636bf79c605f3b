"""The processor that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's headers


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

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
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if target.is_arm64 and _has_dot_product():
        return target._replace(features=f"{features},+dotprod".lstrip(","))
    return target


def _has_dot_product() -> bool:
    """Arm's `sdot`, which LLVM leaves out of the features that it lists."""
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
