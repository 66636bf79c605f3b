"""From LLVM IR to machine code: functions in this process, or an object file."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import llvmlite.binding as llvm

from unpadded.backends.cpu import cache
from unpadded.backends.cpu.target import Target, host

_library_numbers = itertools.count()


class Library:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, source: str, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        described = repr((source, host(), llvm.llvm_version_info))
        key = hashlib.sha256(described.encode()).hexdigest()
        code = cache.load(key)
        if code is None:
            with optimized(source, host()) as module:
                code = _machine(host()).emit_object(module)
            cache.store(key, code)
        linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            linker.import_symbol(name, address)
        for name in exports:
            linker.export_symbol(name)
        self._loaded = linker.link(_engine(), f"unpadded{next(_library_numbers)}")
        self.addresses: dict[str, int] = {name: self._loaded[name] for name in exports}


def assembly(source: str, target: Target) -> str:
    """The code for any target, whether or not this machine can run it."""
    with optimized(source, target) as module:
        return str(_machine(target).emit_assembly(module))


def link_object(
    sources: Sequence[str], exports: Sequence[str], prefix: str, target: Target
) -> bytes:
    """One object file. Modules share a function that one declares and another defines.

    All but the `exports` become local, and are given the `prefix`.
    """
    with llvm.create_context() as context, ExitStack() as stack:
        whole, *parts = (stack.enter_context(llvm.parse_assembly(s, context)) for s in sources)
        shared = {
            f.name for module in (whole, *parts) for f in module.functions if f.is_declaration
        }
        for part in parts:
            _make_local(f for f in part.functions if f.name not in shared)
            whole.link_in(part)
        for function in _make_local(f for f in whole.functions if f.name not in exports):
            function.name = prefix + function.name
        _optimize(whole, target)
        return bytes(_machine(target).emit_object(whole))


def _make_local(functions: Iterable[llvm.ValueRef]) -> list[llvm.ValueRef]:
    defined = [function for function in functions if not function.is_declaration]
    for function in defined:
        function.linkage = "internal"
    return defined


@contextmanager
def optimized(source: str, target: Target) -> Iterator[llvm.ModuleRef]:
    # Left to the collector after an error, the context might be freed ahead of its module.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        _optimize(module, target)
        yield module


def _optimize(module: llvm.ModuleRef, target: Target) -> None:
    machine = _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The code is vectorised and unrolled as it is emitted, so only cleaning up is left to do.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    reach = "small" if _has_jit_link(target) else "large"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel=reach
    )


@functools.cache
def _engine() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_machine(host()), use_jit_link=_has_jit_link(host()))


def _has_jit_link(target: Target) -> bool:
    """JITLink loads code next to its constants. The older linker may put gigabytes between them,
    and then aborts the process unless the code uses addresses of full width."""
    return not target.is_windows
