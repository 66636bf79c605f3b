"""A frozen program as a C header and an object file. Importing this needs LLVM."""

from __future__ import annotations

from pathlib import Path

from unpadded.backends.cpu.jit import link_object
from unpadded.backends.cpu.processors import target_named
from unpadded.backends.cpu.target import host
from unpadded.export.c.entries import Entries
from unpadded.export.c.header import header
from unpadded.export.c.signature import Signature
from unpadded.export.program import FrozenProgram
from unpadded.export.step_file import write_atomically


def export_c(program: FrozenProgram, folder: Path, name: str, cpu: str | None) -> None:
    signature, target = Signature(program, name), host() if cpu is None else target_named(cpu)
    entries = Entries(program, signature, target)
    code = link_object(entries.sources(), entries.exports, f"{name}_", target)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{name}.o", code)
    write_atomically(folder / f"{name}.h", header(program, signature, target).encode("ascii"))
