"""The innermost step of `gemm`, for each type of operand, in the best instructions at hand.

A *word* holds as many terms of a narrow type as fill one lane of the sums: two of bfloat16, or four
of int8. Every way to multiply a type's words gives the same bits, but for denormal numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from unpadded.backends.cpu.codegen import BFLOAT16, BYTE, INT8, INT32, Type, Value
from unpadded.backends.cpu.target import Target

# From two vectors of words and one of sums to the next sums.
MultiplyAdd: TypeAlias = Callable[[Value, Value, Value], Value]

_FLOAT, _INT16 = Type("float"), Type("i16")
# For each width of vector: the feature, `pmaddubsw` and `pmaddwd`.
_X86_PAIRS = {
    512: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    256: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    128: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
}


def sum_type(operand: Type) -> Type:
    return _FLOAT if operand == BFLOAT16 else operand if operand.is_float else INT32


def multiplies_unsigned_bytes(target: Target) -> bool:
    """VNNI takes bytes with no sign on the left, so there 128 is added to each."""
    return target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bits <= 256)


def multiply_adds(target: Target, operand: Type) -> Sequence[MultiplyAdd]:
    """The rounds that add a word's terms. A whole tile takes each in turn, to save registers."""
    if operand.is_float:
        return [Value.fma]
    if operand == BFLOAT16:
        return [_dpbf16ps] if target.has("avx512bf16") else [_upper_halves, _lower_halves]
    if operand == BYTE:
        return [_vpdpbusd]
    if target.has("dotprod") and target.vector_bits == 128:
        return [_sdot]
    return [_pmaddubsw] if target.has(_X86_PAIRS[target.vector_bits][0]) else [_in_halfwords]


def uses_pmaddubsw(target: Target, operand: Type) -> bool:
    """With that instruction, the sums also gain each negative number on the left, once."""
    return _pmaddubsw in multiply_adds(target, operand)


def _as(vector: Value, element: Type) -> Value:
    bits = vector.type.bits * vector.type.lanes
    return vector.convert("bitcast", element.times(bits // element.bits))


def _bits(vector: Value) -> int:
    return vector.type.bits * vector.type.lanes


def _dpbf16ps(a: Value, b: Value, sums: Value) -> Value:
    halves = (x.convert("bitcast", Type("bfloat", 2 * x.type.lanes)) for x in (a, b))
    name = f"llvm.x86.avx512bf16.dpbf16ps.{_bits(sums)}"
    return sums.body.call(name, sums, *halves, returns=sums.type)


def _upper_halves(a: Value, b: Value, sums: Value) -> Value:
    a, b = (_as(_as(x, INT32) & -(2**16), _FLOAT) for x in (a, b))
    return a.fma(b, sums)


def _lower_halves(a: Value, b: Value, sums: Value) -> Value:
    a, b = (_as(_as(x, INT32) << 16, _FLOAT) for x in (a, b))
    return a.fma(b, sums)


def _vpdpbusd(a: Value, b: Value, sums: Value) -> Value:
    return sums.body.call(f"llvm.x86.avx512.vpdpbusd.{_bits(sums)}", sums, a, b, returns=sums.type)


def _sdot(a: Value, b: Value, sums: Value) -> Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return sums.body.call(name, sums, _as(a, INT8), _as(b, INT8), returns=sums.type)


def _pmaddubsw(a: Value, b: Value, sums: Value) -> Value:
    """`|a| * b`, or `|a| * ~b` where `a` is negative. Two such products do not saturate.

    Negating `b` would leave nothing to correct, but `psignb` takes a turn of the multipliers.
    """
    _, multiply, widen = _X86_PAIRS[_bits(sums)]
    a, b, call = _as(a, INT8), _as(b, INT8), sums.body.call
    halfwords = _INT16.times(2 * sums.type.lanes)
    pairs = call(f"llvm.x86.{multiply}", (a < 0).select(-a, a), b ^ (a >> 7), returns=halfwords)
    return sums + call(f"llvm.x86.{widen}", pairs, pairs.like(1), returns=sums.type)


def _in_halfwords(a: Value, b: Value, sums: Value) -> Value:
    a, b = _as(a, _INT16), _as(b, _INT16)
    pairs = _as((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8), INT32)
    return sums + (pairs >> 16) + (pairs << 16 >> 16)
