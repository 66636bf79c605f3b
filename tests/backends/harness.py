"""Other processors' shapes on this one, and memory that cannot be overrun unnoticed."""

import ctypes
import functools
import math
import mmap
import sys

import numpy as np
import pytest
import torch

from benchmarks.machine import threads as threads
from reference import named_tensors
from unpadded import Ragged, scan
from unpadded.backends import cpu
from unpadded.backends.cpu import jit, runtime, target
from unpadded.backends.cpu.codegen import Module
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.runtime.dots import emit_dots
from unpadded.backends.cpu.runtime.gemm import emit_gemm
from unpadded.backends.cpu.runtime.pack import emit_pack
from unpadded.backends.cpu.target import Target, host
from unpadded.steps import cache

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target(X86, "skylake-avx512", "+avx,+avx2,+fma,+avx512f"),
    "avx2": Target(X86, "haswell", "+avx,+avx2,+fma"),
    "sse2": Target(X86, "x86-64", "+sse2"),
    "neon": Target(ARM, "neoverse-n1", "+neon"),
}
POISON = 0xFF  # NaN as a float of either size, and -1 as an index

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")
needs_x86 = pytest.mark.skipif(not host().is_x86, reason="needs an x86 processor")


@functools.cache
def shaped_like(name):
    """This processor, claiming another's vectors. LLVM splits those that are too wide for it."""
    claims = {key: getattr(TARGETS[name], key) for key in ("vector_bits", "vector_registers")}
    return type("Shaped", (Target,), claims)(*host())


@functools.cache
def products(name, element):
    """The products with the tiles of the processor `name`, compiled for this one."""
    module = Module(shaped_like(name))
    routines = (emit_gemm, emit_dots, emit_pack) if element.is_float else (emit_gemm,)
    exports = [emit(module, element) for emit in routines]
    return Library(str(module), exports, runtime.torch_symbols())


def generate_for(monkeypatch, name):
    """Makes `scan` compile anew, with the shapes of the processor `name`."""
    for module_name, module in list(sys.modules.items()):
        is_generator = module_name.startswith(cpu.__name__) and module not in (jit, target)
        if is_generator and hasattr(module, "host"):
            monkeypatch.setattr(module, "host", lambda: shaped_like(name))
    monkeypatch.setattr(runtime, "products", functools.partial(products, name))
    forget_plans(monkeypatch)


def forget_plans(monkeypatch):
    monkeypatch.setattr(cache, "_entries", {})


def c_function(library, name, arguments):
    """A function of `library` whose arguments are all integers or addresses."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(library.addresses[name])


def cell_and_inputs(cell_type, input_size, hidden_size, lengths, dtype=torch.float32):
    cell = cell_type(input_size, hidden_size).to(dtype)
    made = cell.make_inputs(sum(lengths), dtype, torch.default_generator)

    def ragged(x):
        return Ragged.from_lengths(x.requires_grad_(x.is_floating_point()), lengths)

    xs = tuple(map(ragged, made)) if isinstance(made, tuple) else ragged(made)
    return cell, xs, cell.init_state(len(lengths), dtype)


def train_natively(cell, xs, init):
    """The results of a scan, and the gradients of their squares, by name."""
    results = named_tensors(scan(cell, xs, init, backend="native"), "result")
    sources = named_tensors(xs, "xs") | dict(cell.named_parameters())
    sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
    loss = sum(tensor.square().sum() for tensor in results.values() if tensor.requires_grad)
    gradients = torch.autograd.grad(loss, list(sources.values()))
    return results | dict(zip(sources, gradients, strict=True))


class Fence:
    """Poisoned memory between two pages that crash the process when they are read or written.

    It touches the page on one `side`. On the other, the poison in the gap shows any write.
    """

    def __init__(self, nbytes, side):
        page = mmap.PAGESIZE
        inside = -(-max(nbytes, 1) // page) * page
        whole = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
        for guard in (whole[:page], whole[-page:]):
            address = ctypes.c_void_p(guard.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        room = whole[page:-page]
        room.fill(POISON)
        if side == "start":
            self.bytes, self._gap = room[:nbytes], room[nbytes:]
        else:
            self.bytes, self._gap = room[inside - nbytes :], room[: inside - nbytes]

    @property
    def is_intact(self):
        return bool((self._gap == POISON).all())


class Fences(list):
    def __init__(self, side):
        super().__init__()
        self.side = side

    def take(self, nbytes):
        self.append(Fence(nbytes, self.side))
        return self[-1].bytes

    def empty(self, shape, dtype):
        if not math.prod(shape):
            return torch.tensor([], dtype=dtype).view(shape)
        memory = self.take(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(shape).detach()

    def copy(self, tensor):
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    @property
    def are_intact(self):
        return all(fence.is_intact for fence in self)
