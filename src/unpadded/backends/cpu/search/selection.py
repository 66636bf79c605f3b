"""Choosing among a step's log-probabilities: the best few, or one at random."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unpadded.backends.cpu.codegen import BOOL, INT, POINTER, Function, Module, Type, Value
from unpadded.backends.cpu.codegen.transcendental import exp, resized

DOUBLE = Type("double")


class Heap:
    """The best `size` candidates so far, with the worst on top. Of equals, the earlier is better.

    Their indices are at `address`, and their values follow. An empty place holds -inf.
    """

    def __init__(self, address: Value, size: Value, type: Type) -> None:
        self.indices, self.size, self.type = address, size, type
        self.values = address + size * 8

    def value(self, at: Value | int) -> Value:
        return (self.values + at * (self.type.bits // 8)).load(self.type)

    def __getitem__(self, at: Value | int) -> tuple[Value, Value]:
        return self.value(at), self.indices[at]

    def __setitem__(self, at: Value | int, candidate: Sequence[Value]) -> None:
        (self.values + at * (self.type.bits // 8)).store(candidate[0])
        self.indices[at] = candidate[1]

    def clear(self, f: Function) -> None:
        with f.loop(self.size) as at:
            self[at] = f.constant(-math.inf, self.type), at

    def offer(self, f: Function, value: Value, index: Value) -> None:
        """`index` must be higher than that of any earlier offer."""
        with f.when(value > self.value(0)):
            f.call("replace_top", self.indices, self.size, self.size, value, index)

    def offer_row(
        self, f: Function, row: Value, count: Value, total: Value, first_index: Value
    ) -> Value:
        """Offers `total` plus each number of `row`. False if one of those is NaN or +inf."""
        arguments = self.indices, self.size, row, count, total, first_index
        return f.call("offer_row", *arguments, returns=BOOL)

    def sort(self, f: Function) -> None:
        """Best first. It is then a heap no longer."""
        with f.loop(self.size, start=1) as done:
            last = self.size - done
            moved = self[last]
            self[last] = self[0]
            f.call("replace_top", self.indices, self.size, last, *moved)


def sample(
    f: Function, row: Value, count: Value, best: Value, temperature: Value, bits: Value, room: Value
) -> Value:
    """An index into `row`, whose largest number is `best`, picked by 64 random `bits`."""
    return f.call("sample", row, count, best, temperature, bits, room, returns=INT)


def random_bits(seed: Value, counter: Value) -> Value:
    """SplitMix64's number `counter`."""
    word = seed + (counter + 1) * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        word = (word ^ word.binary("lshr", shift)) * _signed(factor)
    return word


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def emit_selection(module: Module, type: Type) -> None:
    """The functions that the above call. They read, and `sample` writes, a vector past a row."""
    _emit_replace_top(module, type)
    _emit_offer_row(module, type)
    _emit_sample(module, type)


def _is_worse(a: Sequence[Value], b: Sequence[Value]) -> Value:
    return (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] > b[1]))


def _emit_replace_top(module: Module, type: Type) -> None:
    f = module.function("replace_top", POINTER, INT, INT, type, INT)
    address, size, used, *candidate = f.args
    heap, hole = Heap(address, size, type), f.variable(0)
    top = f.mark()
    left = hole.value * 2 + 1
    with f.when(left < used):
        right = (left + 1).at_most(used - 1)
        child = _is_worse(heap[right], heap[left]).select(right, left)
        with f.when(_is_worse(heap[child], candidate), then_jump_to=top):
            heap[hole.value] = heap[child]
            hole.value = child
    heap[hole.value] = candidate


def _emit_offer_row(module: Module, type: Type) -> None:
    f = module.function("offer_row", POINTER, INT, POINTER, INT, type, INT, returns=BOOL)
    address, size, row, count, total, first_index = f.args
    heap, itemsize = Heap(address, size, type), type.bits // 8
    lanes = f.target.lanes(itemsize)
    with f.loop(count, step=lanes) as start:
        totals = (row + start * itemsize).load(type.times(lanes)) + total.splat(lanes)
        # Most vectors hold nothing that beats the top. A NaN does not pass for less.
        is_notable = ~(totals <= heap.value(0).splat(lanes))
        is_notable &= f.first_lanes((count - start).at_most(lanes), lanes)
        pending = f.variable(is_notable.convert("bitcast", Type(f"i{lanes}")).convert("zext", INT))
        top = f.mark()
        with f.when(pending.value.ne(0), then_jump_to=top):
            at = start + f.call("llvm.cttz.i64", pending.value, f.constant(1, BOOL), returns=INT)
            pending.value &= pending.value - 1
            value = (row + at * itemsize).load(type) + total
            with f.when(~(value < math.inf)):
                f.leave(f.constant(False, BOOL))
            heap.offer(f, value, first_index + at)
    f.leave(f.constant(True, BOOL))


def _emit_sample(module: Module, type: Type) -> None:
    f = module.function("sample", POINTER, INT, type, type, INT, POINTER, returns=INT)
    row, count, best, temperature, bits, weights = f.args
    itemsize = type.bits // 8
    lanes = f.target.lanes(itemsize)
    with f.flushing_denormals(), f.loop(count, step=lanes) as start:
        gaps = (row + start * itemsize).load(type.times(lanes)) - best.splat(lanes)
        (weights + start * itemsize).store(exp(gaps / temperature.splat(lanes)))

    def weight(at: Value) -> Value:
        return resized((weights + at * itemsize).load(type), 64)

    total, reached = (f.variable(f.constant(0, DOUBLE)) for _ in range(2))
    with f.loop(count) as at:
        total.value += weight(at)
    # Below the total, so the running sum passes it, and does so at a token that has some weight.
    goal = bits.binary("lshr", 12).convert("sitofp", DOUBLE) * 2.0**-52 * total.value
    with f.loop(count - 1) as at:
        reached.value += weight(at)
        with f.when(reached.value > goal):
            f.leave(at)
    f.leave(count - 1)
