"""Types, constants and maps as Triton expressions.

A boolean is a byte that holds 0 or 1. Half precision is float32 until it is stored.
"""

from __future__ import annotations

import math

import torch

from unpadded.compiler.ir import Node
from unpadded.compiler.ir.maps import COMPARISONS, TRANSCENDENTAL
from unpadded.compiler.record.carriers import carrier_of

TYPES = {
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.bool: "tl.uint8",
}

# The maps that CUDA's math library computes, with its name for each.
LIBDEVICE = {op: op for op in (*TRANSCENDENTAL, "fmod", "copysign", "trunc") if op != "sigmoid"}
LIBDEVICE["round"] = "rint"

_ANY_TYPE = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "abs": "tl.abs({0})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "where": "tl.where({0} != 0, {1}, {2})",
}
_FLOAT64 = {
    **_ANY_TYPE,
    **{op: f"libdevice.{name}({{all}})" for op, name in LIBDEVICE.items()},
    "neg": "{0} * -1.0",  # Triton 3.6 subtracts from zero, which loses the sign of a zero
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "sigmoid": "1.0 / (1.0 + libdevice.exp(-{0}))",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
}
# Triton's plain float32 division and root are approximate. The backward pass may recompute a value
# with torch and compare the two, so they must round as torch does.
_FLOAT32 = {**_FLOAT64, "div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_SHIFT_FITS = "({1} >= 0) & ({1} < {bits})"
_INTEGER = {
    **_ANY_TYPE,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    "neg": "-{0}",
    "div": "{0} // {1}",  # Triton's rounds towards zero
    "fmod": "{0} % {1}",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "-{0} - 1",
    "bitwise_left_shift": f"tl.where({_SHIFT_FITS}, {{0}} << {{1}}, 0)",
    "bitwise_right_shift": f"tl.where({_SHIFT_FITS}, {{0}} >> {{1}}, -({{0}} < 0).to({{type}}))",
}
_BOOLEAN = {**_INTEGER, "add": "{0} | {1}", "sub": "{0} ^ {1}", "bitwise_not": "{0} ^ 1"}
_TABLES = {torch.float32: _FLOAT32, torch.float64: _FLOAT64, torch.bool: _BOOLEAN}


def spelling(op: str, dtype: torch.dtype, *args: str) -> str | None:
    """The map `op` on operands of `dtype`, if Triton has it."""
    template = _TABLES.get(carrier_of(dtype), _INTEGER).get(op)
    if template is None:
        return None
    text = template.format(*args, all=", ".join(args), bits=8 * dtype.itemsize, type=TYPES[dtype])
    return f"({text}).to(tl.uint8)" if op in COMPARISONS else text


def cast(value: str, node: Node) -> str:
    value = f"({value} != 0)" if node.dtype is torch.bool else value
    dtype = carrier_of(node.dtype)
    if node.args[0].dtype.is_floating_point and dtype.itemsize < 4:
        value += ".to(tl.int64)"  # so that it wraps around, as in torch
    return f"{value}.to({TYPES[dtype]})"


def nearest(value: str, dtype: torch.dtype) -> str:
    """`value` rounded to a number that `dtype` has.

    Every result is, as in torch: the backward pass may recompute one with torch and compare.
    """
    if dtype is torch.float16:
        return f"{value}.to(tl.float16).to(tl.float32)"
    return f"nearest_bfloat16({value})" if dtype is torch.bfloat16 else value


def full(dims: str, number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full({dims}, {int(number)}, {TYPES[dtype]})"
    number = torch.tensor(number, dtype=dtype, device="cpu").item()
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    filled = f"tl.full({dims}, {text}, {TYPES[carrier_of(dtype)]})"
    return f"({filled} * -1.0)" if text == "-0.0" else filled  # `tl.full` drops a zero's sign
