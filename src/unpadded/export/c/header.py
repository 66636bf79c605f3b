"""The text of the header."""

from __future__ import annotations

import json
import re
import textwrap

import torch

from unpadded.backends.cpu.target import Target
from unpadded.export.c.signature import Array, Code, Signature
from unpadded.export.fields import name_of
from unpadded.export.program import FrozenProgram

_C_TYPES = {torch.float32: "float", torch.float64: "double", torch.bool: "uint8_t"}
_ROWS = {"x": "tokens", "static": "sequences", "state": "sequences", "y": "tokens"}
_USES = {"x": "read", "static": "read", "state": "updated in place", "y": "written"}
_MEANINGS = {
    Code.OK: "Success.",
    Code.BAD_OFFSETS: "A count or an offset breaks the rules below. The state and y are untouched.",
    Code.BAD_INDEX: "The step used an index that is out of range.",
    Code.DIVIDED_BY_ZERO: "The step divided an integer by zero.",
    Code.FAILED_CHECK: "The step failed an assertion, or met a matrix that it cannot factorise.",
}
_TEMPLATE = """\
/* The step {step}, frozen in {precision} by unpadded.
 *
 * Link {name}.o and the C math library. It was compiled for {cpu} ({triple}),
 * and holds the weights. It allocates nothing and starts no thread. Any number of threads may call
 * it at once, each with a workspace of its own. */
#ifndef UNPADDED_{name}_H
#define UNPADDED_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The results of {name}_scan and {name}_step. After one of the last three, the state and y hold
 * nothing of use. */
enum {{
{codes}
}};

/* The size of a workspace for up to so many sequences, with so many tokens in all.{longest}
 * It may have any alignment and contents. The result is SIZE_MAX for a count that is negative or
 * over 2^31. */
size_t {name}_workspace_bytes(int64_t sequences, int64_t tokens{longest_parameter});

/* Runs the step along every sequence. Sequence i is the tokens from offsets[i] up to
 * offsets[i + 1], and may be empty. Offsets start at 0 and never decrease, and the last is the
 * number of tokens. Arrays are row-major, with no gaps, and must not overlap.
 *
{table}
 */
{scan}

/* Runs one step for each row: {name}_scan with one token in every sequence. It needs the workspace
 * of `rows` sequences and `rows` tokens. */
{frame}

#ifdef __cplusplus
}}
#endif

#endif
"""
_LONGEST = """
 * `longest` is the most positions in one sequence of a ragged static, and its product with
 * `sequences` is a count too."""


def header(program: FrozenProgram, signature: Signature, target: Target) -> str:
    name = signature.name
    codes = [f"    {name}_{code.name} = {code.value}" for code in Code]
    codes = [f"{code}," for code in codes[:-1]] + codes[-1:]
    pairs = zip(codes, _MEANINGS.values(), strict=True)
    return _TEMPLATE.format(
        name=name,
        step=_as_text(json.dumps(program.interface.name)),
        precision=program.precision,
        cpu=target.cpu,
        triple=target.triple,
        codes="\n".join(f"    /* {meaning} */\n{code}" for code, meaning in pairs),
        longest=_LONGEST * signature.is_ragged,
        longest_parameter=", int64_t longest" * signature.is_ragged,
        table=_table(program, signature),
        scan=_prototype(signature, "scan", "int64_t sequences", "const int64_t *offsets"),
        frame=_prototype(signature, "step", "int64_t rows"),
    )


def _table(program: FrozenProgram, signature: Signature) -> str:
    rows, firsts = [("offsets", "int64[sequences + 1]", "read")], dict[int, str]()
    for array in signature.arrays:
        rows.append((array.name, _shape(array), _use(array)))
        if axis := array.ragged_axis:
            first = firsts.setdefault(axis, own := f"{array.name}_offsets")
            rule = "cuts the positions into sequences" if first == own else f"must equal {first}"
            rule += ", none of them empty" * (axis in program.nonempty)
            rows.append((own, "int64[sequences + 1]", rule))
    if signature.has_seed:
        rows.append(("seed", "uint64", "equal seeds give equal noise: pass a new one each call"))
    widths = [max(len(row[at]) for row in rows) for at in (0, 1)]
    return "\n".join(f" *   {a:{widths[0]}}  {b:{widths[1]}}  {c}" for a, b, c in rows)


def _shape(array: Array) -> str:
    rows = "positions" if array.ragged_axis else _ROWS[array.root]
    extents = [str(extent) for extent in array.type.features if extent is not None]
    return f"{name_of(array.type.dtype)}[{', '.join([rows, *extents])}]"


def _use(array: Array) -> str:
    origin = f"{_as_text(array.leaf)}, " * (array.leaf != array.root)
    return origin + "real parts and then imaginary ones, " * array.is_complex + _USES[array.root]


def _as_text(text: str) -> str:
    """Nothing in it can end a comment or a line, start a comment, or be a trigraph."""
    return re.sub(r"[^ -~]|[*?]", lambda found: f"<U+{ord(found[0]):04X}>", text)


def _prototype(signature: Signature, function: str, *parameters: str) -> str:
    listed = [*parameters]
    for array in signature.arrays:
        dtype, const = array.type.dtype, "const " * (array.root in ("x", "static"))
        listed.append(f"{const}{_C_TYPES.get(dtype, f'{name_of(dtype)}_t')} *{array.name}")
        listed += [f"const int64_t *{array.name}_offsets"] * bool(array.ragged_axis)
    listed += ["uint64_t seed"] * signature.has_seed + ["void *workspace"]
    indented = textwrap.indent(",\n".join(listed), " " * 4)
    return f"int {signature.name}_{function}(\n{indented});"
