"""LLVM values with Python's operators. Each operation appends a line to a function's body.

The text is written directly, since llvmlite's own builder has little support for vectors and is
several times slower, which a kernel that is found in the disk cache would still pay for.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch


class Type(NamedTuple):
    element: str
    lanes: int = 1
    is_signed: bool = True

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        return {"float": 32, "double": 64, "ptr": 64}.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        scalar = f"{'f' if self.is_float else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def times(self, lanes: int) -> Type:
        return self._replace(lanes=lanes)


BOOL, BYTE = Type("i1", is_signed=False), Type("i8", is_signed=False)
INT, INT32, INT8, POINTER = Type("i64"), Type("i32"), Type("i8"), Type("ptr")
BFLOAT16 = Type("i16", is_signed=False)  # as its bits, which only a product computes with
TYPES = {
    torch.float32: Type("float"),
    torch.float64: Type("double"),
    torch.bfloat16: BFLOAT16,
    torch.bool: BOOL,
    torch.uint8: BYTE,
    torch.int8: INT8,
    torch.int16: Type("i16"),
    torch.int32: INT32,
    torch.int64: INT,
}

Operand: TypeAlias = "Value | float"


class Body:
    """The instructions of one function."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._declarations = declarations

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, number: Operand, type: Type = INT) -> Value:
        if isinstance(number, Value):
            return number
        if type.is_float:
            with np.errstate(over="ignore"):
                rounded = float(np.float32(number)) if type.bits == 32 else number
            text = f"0x{struct.pack('>d', rounded).hex()}"
        else:
            text = str(int(number))
        return Value(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        type = lanes[0].type.times(len(lanes))
        vector = Value(self, type, "poison")
        for at, lane in enumerate(lanes):
            vector = self.emit(type, f"insertelement {vector}, {lane}, i32 {at}")
        return vector

    def call(self, name: str, *args: Value | int, returns: Type | None = None) -> Value:
        """Calls a function, and declares it unless the module defines it."""
        values, result = [self.constant(arg) for arg in args], returns or "void"
        types = ", ".join(str(value.type) for value in values)
        self._declarations.setdefault(name, f"declare {result} @{name}({types})")
        return self.call_at(f"@{name}", values, returns)

    def barrier(self) -> None:
        """Keeps LLVM from moving or merging loads across this point. It is no instruction."""
        self.lines.append('fence syncscope("singlethread") seq_cst')

    def call_at(self, callee: str, args: Sequence[Value], returns: Type | None) -> Value:
        instruction = f"call {returns or 'void'} {callee}({', '.join(map(str, args))})"
        if returns:
            return self.emit(returns, instruction)
        self.lines.append(instruction)
        return self.constant(0)


class Value:
    """A scalar or a vector. Adding an integer to a pointer moves it by so many bytes."""

    def __init__(self, body: Body, type: Type, text: str) -> None:
        self.body, self.type, self.text = body, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, number: Operand) -> Value:
        return self.body.constant(number, self.type)

    def binary(self, op: str, other: Operand) -> Value:
        return self.body.emit(self.type, f"{op} {self}, {self.like(other).text}")

    def _pick(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        if self.type.is_float:
            return floating
        return signed if self.type.is_signed else unsigned or signed

    def __add__(self, other: Operand) -> Value:
        if self.type == POINTER:
            offset = self.body.constant(other)
            return self.body.emit(POINTER, f"getelementptr i8, {self}, {offset}") if other else self
        return self.binary(self._pick("fadd", "add"), other)

    def __sub__(self, other: Operand) -> Value:
        return self.binary(self._pick("fsub", "sub"), other)

    def __mul__(self, other: Operand) -> Value:
        return self.binary(self._pick("fmul", "mul"), other)

    def __truediv__(self, other: Operand) -> Value:
        """For integers, the quotient rounded towards zero."""
        return self.binary(self._pick("fdiv", "sdiv", "udiv"), other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary(self._pick("frem", "srem", "urem"), other)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("ashr" if self.type.is_signed else "lshr", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.body.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def _compare(self, predicate: str, other: Operand) -> Value:
        instruction = f"{self._pick('fcmp', 'icmp')} {predicate} {self}, {self.like(other).text}"
        return self.body.emit(BOOL.times(self.type.lanes), instruction)

    def __lt__(self, other: Operand) -> Value:
        return self._compare(self._pick("olt", "slt", "ult"), other)

    def __le__(self, other: Operand) -> Value:
        return self._compare(self._pick("ole", "sle", "ule"), other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Value:
        return self._compare(self._pick("oeq", "eq"), other)

    def ne(self, other: Operand) -> Value:
        return self._compare(self._pick("une", "ne"), other)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        branches = (if_true, if_false)
        type = next((branch.type for branch in branches if isinstance(branch, Value)), INT)
        first, second = (self.body.constant(branch, type) for branch in branches)
        return self.body.emit(type, f"select {self}, {first}, {second}")

    def at_least(self, low: Operand) -> Value:
        """NaN stays NaN, here and in `at_most`."""
        return (self < low).select(low, self)

    def at_most(self, high: Operand) -> Value:
        return (self > high).select(high, self)

    def convert(self, instruction: str, type: Type) -> Value:
        return self.body.emit(type, f"{instruction} {self} to {type}")

    def frozen(self) -> Value:
        """The same value, but never undefined, and opaque to LLVM's reasoning about loops."""
        return self.body.emit(self.type, f"freeze {self}")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        args = [self, *map(self.like, others)]
        return self.body.call(f"llvm.{name}.{self.type.suffix}", *args, returns=self.type)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def lane(self, at: int) -> Value:
        """One lane of a vector. A scalar stands for the same value in every lane."""
        if self.type.lanes == 1:
            return self
        return self.body.emit(self.type.times(1), f"extractelement {self}, i32 {at}")

    def shuffle(self, other: Operand, picks: Sequence[int]) -> Value:
        """The lanes `picks` of this vector followed by `other`."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        instruction = f"shufflevector {self}, {self.like(other)}, {mask}"
        return self.body.emit(self.type.times(len(picks)), instruction)

    def splat(self, lanes: int) -> Value:
        if lanes == 1:
            return self
        type = self.type.times(lanes)
        first = self.body.emit(type, f"insertelement {type} poison, {self}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def load(self, type: Type = INT) -> Value:
        """Nothing is assumed of alignment. A bool takes a byte in memory."""
        if type.element == "i1":
            return self.load(BYTE.times(type.lanes)).ne(0)
        return self.body.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Operand) -> None:
        value = self.body.constant(value)
        if value.type.element == "i1":
            value = value.convert("zext", BYTE.times(value.type.lanes))
        self.body.lines.append(f"store {value}, {self}, align 1")

    def observe(self) -> Value:
        """Loads an int64, and with it all that was written before another thread published it."""
        return self.body.emit(INT, f"load atomic i64, {self} acquire, align 8")

    def publish(self, number: int) -> None:
        self.body.lines.append(f"store atomic i64 {number:d}, {self} release, align 8")

    def advance(self) -> Value:
        """Adds 1 to an int64 that threads share, and gives its old value."""
        return self.body.emit(INT, f"atomicrmw add {self}, i64 1 monotonic")

    def exchange(self, old: int, new: int) -> Value:
        """Whether this thread is the one that changed the int64 from `old` to `new`."""
        pair = self.body.emit(INT, f"cmpxchg {self}, i64 {old:d}, i64 {new:d} acq_rel acquire")
        return self.body.emit(BOOL, f"extractvalue {{ i64, i1 }} {pair.text}, 1")

    def call(self, *args: Value, returns: Type | None = None) -> Value:
        """Calls the function at this address."""
        return self.body.call_at(self.text, args, returns)

    def prefetch(self, for_writing: bool = False) -> None:
        options = (self.body.constant(option, INT32) for option in (for_writing, 3, 1))
        self.body.call("llvm.prefetch.p0", self, *options)

    def __getitem__(self, index: Operand) -> Value:
        """An element of an array of int64."""
        return (self + index * 8).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index * 8).store(value)
