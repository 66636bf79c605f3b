"""The instructions of each `map` of the IR, at any vector width."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from unpadded.backends.cpu.codegen import transcendental, trigonometric
from unpadded.backends.cpu.codegen.functions import Function
from unpadded.backends.cpu.codegen.values import BFLOAT16, BOOL, INT, INT32, Type, Value


def _through_c_library(name: str, *args: Value) -> Value:
    body, scalar = args[0].body, args[0].type.times(1)
    symbol = f"{name}f" if scalar.bits == 32 else name
    assert isinstance(body, Function)
    if symbol == "hypotf" and body.target.is_windows:
        symbol = "_hypotf"  # Microsoft's `hypotf` exists only in a header, and calls this
    lanes = ([arg.lane(at) for arg in args] for at in range(args[0].type.lanes))
    return body.vector([body.call(symbol, *lane, returns=scalar) for lane in lanes])


def _where_valid(is_valid: Value, ours: Value, name: str, *args: Value) -> Value:
    """`ours`, with the C library's result in the rare lanes that it does not cover."""
    f = ours.body
    assert isinstance(f, Function)
    result = f.variable(ours)
    with f.when(fold(Value.__or__, ~is_valid, 0)):
        result.value = is_valid.select(ours, _through_c_library(name, *args))
    return result.value


def _periodic(name: str, x: Value) -> Value:
    is_valid = x.intrinsic("fabs") <= trigonometric.LIMIT
    return _where_valid(is_valid, getattr(trigonometric, name)(x), name, x)


def _power(base: Value, exponent: Value) -> Value:
    if base.type.bits == 64:
        return _through_c_library("pow", base, exponent)
    is_valid = (base > 0) & (base < math.inf) & (exponent.intrinsic("fabs") < math.inf)
    return _where_valid(is_valid, transcendental.power(base, exponent), "pow", base, exponent)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.intrinsic(name, *others)


def _extreme(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """As in torch, NaN wins."""
    winner = beats(a, b).select(a, b)
    return a.ne(a).select(a, winner) if a.type.is_float else winner


def _shift(shift: Callable[[Value, Value], Value], a: Value, count: Value) -> Value:
    """A count that is out of range shifts everything out, where LLVM would leave it undefined."""
    last = a.like(a.type.bits - 1)
    is_in_range = (count >= 0) & (count <= last)
    return is_in_range.select(shift(a, count), shift(shift(a, last), a.like(1)))


def _multiply(a: Value, b: Value) -> Value:
    return a.binary("fmul contract", b) if a.type.is_float else a * b


def accumulate(total: Value, term: Value) -> Value:
    """Only here may a product go unrounded into an addition. An elementwise result has to come out
    the same in every nest that computes it, but a sum depends on its nest in any case."""
    return total.binary("fadd contract", term) if total.type.is_float else total + term


def _divide(a: Value, b: Value) -> Value:
    if a.type.is_float or not a.type.is_signed:
        return a / b
    # The lowest integer divided by -1 would trap.
    return b.eq(-1).select(-a, a / b.eq(-1).select(1, b))


_RARE = "exp2 log2 log10 erfc lgamma hypot tan asin acos atan atan2 sinh cosh asinh acosh atanh"
INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    **{n: partial(_through_c_library, n) for n in _RARE.split()},
    **{n: getattr(transcendental, n) for n in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid")},
    **{n: getattr(operator, n) for n in ("add", "sub", "neg", "lt", "le")},
    "mul": _multiply,
    **{n: _intrinsic(n) for n in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "erf": lambda x: transcendental.erf(x) if x.type.bits == 32 else _through_c_library("erf", x),
    **{n: partial(_periodic, n) for n in ("sin", "cos")},
    "pow": _power,
    # Before SSE4.1 this is a call, and not every C library has `roundeven`.
    "round": _intrinsic("nearbyint"),
    "abs": lambda x: x.intrinsic("fabs") if x.type.is_float else (x < 0).select(-x, x),
    "div": _divide,
    "fmod": lambda a, b: a % b if a.type.is_float else a - _divide(a, b) * b,
    "maximum": partial(_extreme, operator.gt),
    "minimum": partial(_extreme, operator.lt),
    "eq": Value.eq,
    "ne": Value.ne,
    "where": Value.select,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": partial(_shift, operator.lshift),
    "bitwise_right_shift": partial(_shift, operator.rshift),
    "copy": lambda x: x,
}


def cast(x: Value, scalar: Type) -> Value:
    source, type = x.type, scalar.times(x.type.lanes)
    if scalar == BOOL:
        return x.ne(0)
    if scalar == BFLOAT16:
        return _to_bfloat16(x)
    if source.is_float and type.is_float:
        return x.convert("fpext" if type.bits > source.bits else "fptrunc", type)
    if type.is_float:
        return x.convert("sitofp" if source.is_signed else "uitofp", type)
    if source.is_float:
        # Frozen, so that a NaN becomes some one integer, which an index check can then refuse.
        whole = INT32 if scalar.bits < 32 else INT
        return cast(x.convert("fptosi", whole.times(type.lanes)).frozen(), scalar)
    if type.bits == source.bits:
        return Value(x.body, type, x.text)
    widen = "sext" if source.is_signed else "zext"
    return x.convert(widen if type.bits > source.bits else "trunc", type)


def _to_bfloat16(x: Value) -> Value:
    """From float32, to the nearest, and from a tie to the even one."""
    bits = x.convert("bitcast", INT32.times(x.type.lanes))
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return x.ne(x).select(0x7FC0, rounded).convert("trunc", BFLOAT16.times(x.type.lanes))


def fold(combine: Callable[[Value, Value], Value], vector: Value, identity: float) -> Value:
    """Combines all the lanes of a vector, by halves."""
    while (lanes := vector.type.lanes) > 2:
        half = 1 << ((lanes - 1).bit_length() - 1)
        upper: Sequence[int] = [min(at, lanes) for at in range(half, 2 * half)]
        vector = combine(vector.shuffle(identity, range(half)), vector.shuffle(identity, upper))
    return combine(vector.lane(0), vector.lane(1)) if lanes == 2 else vector


def fold_each(
    combine: Callable[[Value, Value], Value], vectors: Sequence[Value], identity: float
) -> Value:
    """A lane for each vector's `fold`. Four share their shuffles, mostly within four lanes."""
    lanes = vectors[0].type.lanes
    if len(vectors) != 4 or lanes < 4 or lanes & (lanes - 1):
        return vectors[0].body.vector([fold(combine, vector, identity) for vector in vectors])
    evens = [start + at for start in range(0, lanes, 4) for at in (0, 2, lanes, lanes + 2)]
    odds = [at + 1 for at in evens]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(b, evens), a.shuffle(b, odds)) for a, b in pairs]
    total = vectors[0]
    while (half := total.type.lanes // 2) >= 4:
        total = combine(total.shuffle(0, range(half)), total.shuffle(0, range(half, 2 * half)))
    return total
