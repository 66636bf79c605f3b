"""The `native` backend: the whole time loop as machine code, made with LLVM."""

from unpadded.backends.cpu.lanes import LanedLoop
from unpadded.backends.cpu.native import NativeLoop, check_dtypes
from unpadded.backends.cpu.packed import PackedLoop
from unpadded.backends.cpu.search import NativeSearch

__all__ = ["LanedLoop", "NativeLoop", "NativeSearch", "PackedLoop", "check_dtypes"]
