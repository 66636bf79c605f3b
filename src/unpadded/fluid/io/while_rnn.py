"""A `DynamicRNN`, to and from the `while` loop that Paddle stores in its place.

Ahead of the loop, a rank table sorts the sequences, and each step input becomes an array of steps.
In the loop, memories pass through arrays, and `shrink_rnn_memory` drops the sequences that have
ended. After it, the arrays of outputs become sequences again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from unpadded.fluid.io.program_desc import BlockDesc, Kind, OpDesc, dtype_of
from unpadded.fluid.layers.step import Start
from unpadded.fluid.variable import Spec

_SCAFFOLDING = {
    "fill_constant",
    "fill_constant_batch_size_like",
    "less_than",
    "lod_rank_table",
    "lod_tensor_to_array",
    "max_sequence_len",
    "read_from_array",
    "reorder_lod_tensor_by_rank",
    "write_to_array",
}


class Memory(NamedTuple):
    init: str | None
    start: Start
    update: str


@dataclass(eq=False)
class RNNDesc(OpDesc):
    """The keys are names in the block, except in `results`, where they are the outer names."""

    tokens: dict[str, tuple[str, int]] = field(default_factory=dict)  # with the level
    memories: dict[str, Memory] = field(default_factory=dict)
    statics: dict[str, str] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)

    @property
    def sources(self) -> list[str | None]:
        inits = [memory.init for memory in self.memories.values()]
        return [*(name for name, _ in self.tokens.values()), *inits, *self.statics.values()]


def fold(block: BlockDesc) -> None:
    """Replaces each loop that was a `DynamicRNN`, here and within, with an `RNNDesc`."""
    writers: dict[str, OpDesc] = {}
    rnns: dict[str, tuple[RNNDesc, str]] = {}  # by the array of an output, with its inner name
    kept = []
    for op in block.ops:
        if op.block:
            fold(op.block)
        if op.type == "while" and _is_rnn(op, writers):
            op, arrays = _folded(op, writers)
            rnns |= {array: (op, name) for array, name in arrays.items()}
        elif op.type == "array_to_lod_tensor" and op.input("X") in rnns:
            rnn, name = rnns[op.input("X")]
            rnn.results[op.output()] = name
            continue
        writers |= {name: op for names in op.outputs.values() for name in names}
        kept.append(op)
    block.ops = kept
    if any(isinstance(op, RNNDesc) for op in kept):
        _drop_scaffolding(block)


def _is_rnn(loop: OpDesc, writers: dict[str, OpDesc]) -> bool:
    test = _writer(writers, loop.input("Condition"), "less_than")
    return bool(test and _writer(writers, test.input("Y"), "max_sequence_len"))


def _writer(writers: dict[str, OpDesc], name: str, type: str) -> OpDesc | None:
    return writers[name] if name in writers and writers[name].type == type else None


def _folded(loop: OpDesc, writers: dict[str, OpDesc]) -> tuple[RNNDesc, dict[str, str]]:
    condition = loop.input("Condition")
    counter = writers[condition].input("X")
    rnn = RNNDesc("dynamic_rnn", {}, {}, block=BlockDesc(loop.body.vars))
    unshrunk: dict[str, str] = {}  # the array that each memory is read from
    memories: dict[str, str] = {}
    written: dict[str, str] = {}
    for op in loop.body.ops:
        is_at_this_step = op.inputs.get("I") == [counter]
        if op.outputs.get("Out") in ([counter], [condition]):
            continue
        if not is_at_this_step:
            rnn.body.ops.append(op)
        elif op.type == "write_to_array":
            written[op.output()] = op.input("X")
        elif op.type == "read_from_array":
            if cut := _writer(writers, op.input("X"), "lod_tensor_to_array"):
                table = _writer(writers, cut.input("RankTable"), "lod_rank_table") or cut
                rnn.tokens[op.output()] = (
                    cut.input("X"),
                    _level(cut if "level" in cut.attrs else table),
                )
            else:
                unshrunk[op.output()] = op.input("X")
        elif op.type == "shrink_rnn_memory" and op.input("X") in unshrunk:
            memories[op.output()] = unshrunk[op.input("X")]
        elif order := _writer(writers, op.input("X"), "reorder_lod_tensor_by_rank"):
            rnn.statics[op.output()] = order.input("X")
        else:
            rnn.body.ops.append(op)
    if not rnn.tokens:  # Paddle has pruned an input that gave only the lengths
        longest = writers[writers[condition].input("Y")]
        if not (ranks := _writer(writers, longest.input("RankTable"), "lod_rank_table")):
            raise ValueError("a DynamicRNN has no step input")
        rnn.tokens[rnn.body.declare(condition)] = ranks.input("X"), _level(ranks)
    for name, array in memories.items():
        rnn.memories[name] = _memory(array, written.pop(array, name), writers)
    return rnn, written


def _level(op: OpDesc) -> int:
    level = op.attrs.get("level", 0)
    if not isinstance(level, int) or level < 0:
        raise ValueError(f"a DynamicRNN steps through level {level!r}")
    return level


def _memory(array: str, update: str, writers: dict[str, OpDesc]) -> Memory:
    if not (first := _writer(writers, array, "write_to_array")):
        raise ValueError(f"the memory {array} has no first value")
    init, unused = first.input("X"), Spec((), torch.float32)
    if order := _writer(writers, init, "reorder_lod_tensor_by_rank"):
        return Memory(order.input("X"), Start(unused, 0.0, True), update)
    fill = _writer(writers, init, "fill_constant_batch_size_like")
    read = fill and _writer(writers, fill.input("Input"), "read_from_array")
    if fill and read and _writer(writers, read.input("X"), "lod_tensor_to_array"):
        spec = Spec(fill.attrs.get("shape", ()), dtype_of(fill.attrs.get("dtype")))
        return Memory(None, Start(spec, fill.attrs.get("value", 0.0), False), update)
    return Memory(init, Start(unused, 0.0, False), update)


def _drop_scaffolding(block: BlockDesc) -> None:
    readers = Counter(name for op in block.walk() for name in _reads(op))
    kept = []
    for op in reversed(block.ops):
        if op.type in _SCAFFOLDING and op.output() in block.vars and not readers[op.output()]:
            readers.subtract(_reads(op))
        else:
            kept.append(op)
    block.ops = kept[::-1]


def _reads(op: OpDesc) -> list[str | None]:
    if isinstance(op, RNNDesc):
        return [*op.sources, *op.results.values(), *(m.update for m in op.memories.values())]
    return [name for names in op.inputs.values() for name in names]


def unfold(rnn: RNNDesc, outer: BlockDesc, stem: str) -> None:
    """Appends the loop, and all that goes around it, to `outer`."""
    step = BlockDesc(rnn.body.vars)

    def new(kind: int = Kind.TENSOR, dtype: torch.dtype = torch.float32) -> str:
        return outer.declare(stem, kind, dtype)

    zero = {"shape": (1,), "dtype": torch.int64, "value": 0.0, "force_cpu": True}
    start, counter = (outer.emit("fill_constant", new(dtype=torch.int64), zero) for _ in range(2))
    first, level = next(iter(rnn.tokens.values()))
    table = outer.emit("lod_rank_table", new(Kind.RANK_TABLE), {"level": level}, X=first)
    longest = outer.emit("max_sequence_len", new(dtype=torch.int64), RankTable=table)
    going = outer.emit(
        "less_than", new(dtype=torch.bool), {"force_cpu": True}, X=counter, Y=longest
    )

    def by_rank(name: str) -> str:
        return outer.emit("reorder_lod_tensor_by_rank", new(), X=name, RankTable=table)

    for name, (source, level) in rnn.tokens.items():
        steps = new(Kind.ARRAY)
        outer.emit("lod_tensor_to_array", steps, {"level": level}, X=source, RankTable=table)
        step.emit("read_from_array", name, X=steps, I=counter)
    for name, source in rnn.statics.items():
        step.emit("shrink_rnn_memory", name, X=by_rank(source), I=counter, RankTable=table)
    histories = {}
    for name, (init, (spec, value, need_reorder), _) in rnn.memories.items():
        if init is None:
            batch = outer.emit("read_from_array", new(), X=steps, I=start)
            attrs = {"shape": spec.shape, "dtype": spec.dtype, "value": float(value)}
            init = outer.emit("fill_constant_batch_size_like", new(), attrs, Input=batch)
        elif need_reorder:
            init = by_rank(init)
        histories[name] = outer.emit("write_to_array", new(Kind.ARRAY), X=init, I=start)
        whole = step.emit("read_from_array", step.declare(name), X=histories[name], I=counter)
        step.emit("shrink_rnn_memory", name, X=whole, I=counter, RankTable=table)

    step.ops += rnn.body.ops
    arrays = {
        result: step.emit("write_to_array", new(Kind.ARRAY), X=name, I=counter)
        for result, name in rnn.results.items()
    }
    step.emit("increment", counter, {"step": 1.0}, X=counter)
    for name, memory in rnn.memories.items():
        step.emit("write_to_array", histories[name], X=memory.update, I=counter)
    step.emit("less_than", going, {"force_cpu": True}, X=counter, Y=longest)
    outer.ops.append(loop_around(step, going, new(Kind.SCOPES)))
    for result, array in arrays.items():
        outer.emit("array_to_lod_tensor", result, X=array, RankTable=table)


def loop_around(body: BlockDesc, condition: str, scopes: str) -> OpDesc:
    reads, writes = crossing(body)
    inputs, outputs = (
        {"Condition": [condition], "X": reads},
        {"Out": writes, "StepScopes": [scopes]},
    )
    return OpDesc("while", inputs, outputs, {"is_test": True}, body)


def crossing(body: BlockDesc) -> tuple[list[str], list[str]]:
    """The outer variables that a block reads, and those that it writes."""
    sides = [op.inputs for op in body.ops], [op.outputs for op in body.ops]
    reads, writes = (
        [
            *{
                n: None
                for slots in side
                for names in slots.values()
                for n in names
                if n not in body.vars
            }
        ]
        for side in sides
    )
    return reads, writes
