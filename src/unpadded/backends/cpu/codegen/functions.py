"""LLVM modules and functions, with structured control flow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unpadded.backends.cpu.codegen.values import BOOL, BYTE, INT, INT32, POINTER, Body, Type, Value
from unpadded.backends.cpu.target import Target

# The bit of each control register that flushes denormal results. Arm's flushes operands too.
_MXCSR_FTZ, _FPCR_FZ = 1 << 15, 1 << 24


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._declarations: dict[str, str] = {}
        self._functions: dict[str, Function] = {}
        self._globals: dict[str, str] = {}  # the name of each, by its definition

    def function(self, name: str, *parameters: Type, returns: Type | None = None) -> Function:
        function = Function(self, self._declarations, name, parameters, returns)
        self._functions[name] = function
        return function

    def data(self, content: memoryview) -> str:
        """The name of these bytes, which are stored once, at the start of a cache line."""
        escaped = ("\\" + content.hex("\\")) * bool(content)
        return self._global(f'constant [{len(content)} x i8] c"{escaped}", align 64')

    def counter(self) -> str:
        """The name of an int64 that all calls share."""
        return self._global("global i64 0, align 64")

    def _global(self, definition: str) -> str:
        return self._globals.setdefault(definition, f"@data{len(self._globals)}")

    def __str__(self) -> str:
        variables = (f"{name} = private {text}" for text, name in self._globals.items())
        foreign = (line for name, line in self._declarations.items() if name not in self._functions)
        # Left to itself, LLVM would split 512-bit vectors in two.
        bits = self.target.vector_bits
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        # It aligns spilled vectors only given a frame pointer, and one across two pages is slow.
        attributes = f'attributes #0 = {{ nounwind noinline {widths} "frame-pointer"="all" }}'
        return "\n".join([*variables, *foreign, *map(str, self._functions.values()), attributes])


class Variable:
    """A mutable value. LLVM moves it to a register."""

    def __init__(self, address: Value, type: Type) -> None:
        self._address, self.type = address, type

    @property
    def value(self) -> Value:
        return self._address.load(self.type)

    @value.setter
    def value(self, value: Value) -> None:
        self._address.store(value)


class Function(Body):
    def __init__(
        self,
        module: Module,
        declarations: dict[str, str],
        name: str,
        parameters: Sequence[Type],
        returns: Type | None,
    ) -> None:
        super().__init__(declarations)
        self.target, self.name, self._returns = module.target, name, returns
        self.args = [Value(self, type, f"%arg{at}") for at, type in enumerate(parameters)]
        self._allocations: list[str] = []

    def __str__(self) -> str:
        head = f"define {self._returns or 'void'} @{self.name}({', '.join(map(str, self.args))}) #0"
        tail = "unreachable" if self._returns else "ret void"
        return "\n".join([f"{head} {{", *self._allocations, *self.lines, tail, "}"])

    def address_of(self, function: Function) -> Value:
        return Value(self, POINTER, f"@{function.name}")

    def stack(self, nbytes: int) -> Value:
        name = f"%local{len(self._allocations)}"
        alignment = max(8, math.gcd(nbytes, self.target.vector_bits // 8))
        self._allocations.append(f"{name} = alloca [{nbytes} x i8], align {alignment}")
        return Value(self, POINTER, name)

    def variable(self, initial: Value | int) -> Variable:
        initial = self.constant(initial)
        size = initial.type.lanes * max(initial.type.bits // 8, 1)
        variable = Variable(self.stack(size), initial.type)
        variable.value = initial
        return variable

    def record(self, fields: Sequence[Any]) -> Value:
        """Integers and pointers side by side on the stack, for `unpack` to read."""
        address = self.stack(8 * len(fields))
        for at, field in enumerate(fields):
            address[at] = field
        return address

    def unpack(self, address: Value, types: Sequence[Type]) -> list[Value]:
        return [(address + 8 * at).load(type) for at, type in enumerate(types)]

    def leave(self, result: Value | int | None = None) -> None:
        self.lines.append("ret void" if result is None else f"ret {self.constant(result)}")
        self.lines.append(f"{self._label()}:")

    def _label(self) -> str:
        return f"at{len(self.lines)}"

    @contextmanager
    def when(self, condition: Value, then_jump_to: str | None = None) -> Iterator[None]:
        label = self._label()
        self.lines += [f"br {condition}, label %{label}.yes, label %{label}.no", f"{label}.yes:"]
        yield
        self.lines += [f"br label %{then_jump_to or f'{label}.no'}", f"{label}.no:"]

    def mark(self) -> str:
        """A place for `when` to jump back to, which makes it a `while`."""
        label = f"{self._label()}.top"
        self.lines += [f"br label %{label}", f"{label}:"]
        return label

    @contextmanager
    def loop(
        self, stop: Value | int, *, start: Value | int = 0, step: Value | int = 1
    ) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        counter = self.variable(start)
        top = self.mark()
        index = counter.value
        with self.when(index < stop, then_jump_to=top):
            yield index
            counter.value = index.binary("add nsw", step)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A vector of so many `lanes`, of which the first `count` are true."""
        numbers = self.vector([self.constant(lane, INT32) for lane in range(lanes)])
        return numbers < count.convert("trunc", INT32).splat(lanes)

    def pause(self) -> None:
        """Leaves the core to its other thread for a moment, in a loop that waits."""
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause")

    def fill_with_zeros(self, address: Value, nbytes: Value | int) -> None:
        zero, volatile = self.constant(0, BYTE), self.constant(0, BOOL)
        self.call("llvm.memset.p0.i64", address, zero, nbytes, volatile)

    def copy(self, destination: Value, source: Value, nbytes: Value | int) -> None:
        self.call("llvm.memcpy.p0.p0.i64", destination, source, nbytes, self.constant(0, BOOL))

    def in_parallel(
        self, body: Function, count: Value | int, grain: Value | int, data: Value
    ) -> None:
        """Calls `body(start, stop, data)` on ranges that cover `count`, on torch's threads.

        With too little for two threads, no parallel region is opened.
        """
        is_worth_it = self.constant(count) >= self.constant(grain) * 2
        with self.when(is_worth_it):
            self.call(
                "torch_parallel_for", 0, count, grain, self.address_of(body), data, returns=INT32
            )
        with self.when(~is_worth_it):
            self.call(body.name, 0, count, data)

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """A vanishing gradient would otherwise make arithmetic many times slower on some cores."""
        if self.target.is_x86:
            usual, wanted = self.stack(4), self.stack(4)
            self.call("llvm.x86.sse.stmxcsr", usual)
            wanted.store(usual.load(INT32) | _MXCSR_FTZ)
            self.call("llvm.x86.sse.ldmxcsr", wanted)
            yield
            self.call("llvm.x86.sse.ldmxcsr", usual)
        elif self.target.is_arm64:
            usual = self.call("llvm.aarch64.get.fpcr", returns=INT)
            self.call("llvm.aarch64.set.fpcr", usual | _FPCR_FZ)
            yield
            self.call("llvm.aarch64.set.fpcr", usual)
        else:
            yield


RANGE_BODY = (INT, INT, POINTER)  # the parameters of a function that `in_parallel` calls
