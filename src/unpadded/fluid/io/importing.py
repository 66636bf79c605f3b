"""From a stored program to a `Program`. Nothing is computed, and no size allocates anything."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from unpadded.fluid.framework import Block, Program
from unpadded.fluid.io.program_desc import BlockDesc, Kind, OpDesc, dtype_of
from unpadded.fluid.io.while_rnn import RNNDesc, fold
from unpadded.fluid.layers.arrays import empty_array
from unpadded.fluid.layers.inputs import unwritten
from unpadded.fluid.layers.loops import guarded_operator, run_if, run_while
from unpadded.fluid.layers.static_rnn import batching
from unpadded.fluid.layers.step import Signature, named_step, run_dynamic, run_static
from unpadded.fluid.op_types import BY_NAME, OpType, Slot
from unpadded.fluid.operators import Kernel, Operator
from unpadded.fluid.unique_name import UniqueNameGenerator
from unpadded.fluid.variable import Parameter, Spec, Variable

# The operators that have a block, with the attributes that they must have.
_NESTING: dict[str, dict[str, object]] = {
    "while": {},
    "conditional_block": {"is_scalar_condition": True},
    "recurrent": {"reverse": False},
}


def to_program(desc: BlockDesc, source: str) -> tuple[Program, list[str], list[Variable]]:
    """The program, the names of its feeds and its fetches. `source` names it in errors."""
    fold(desc)
    if missing := sorted({reason for op in desc.walk() for reason in _unsupported(op)}):
        raise NotImplementedError(
            f"{source} has operators that unpadded.fluid does not support: {', '.join(missing)}."
        )
    feeds = [op.output() for op in _in_columns(desc, "feed")]
    fetches = [op.input("X") for op in _in_columns(desc, "fetch")]
    if not fetches:
        raise ValueError("it fetches nothing, so it is no inference model")
    desc.ops = [op for op in desc.ops if op.type not in ("feed", "fetch")]
    importer = _Importer(source)
    block = importer.fill(importer.program.global_block(), desc, feeds)
    return importer.program, feeds, [importer.read(block, name) for name in fetches]


def _unsupported(op: OpDesc) -> Iterator[str]:
    if op.type in BY_NAME:
        op_type = BY_NAME[op.type]
        known = {name for slot in op_type.inputs for name in (slot.name, slot.pieces)}
        yield from (f"{op.type} with the input {slot}" for slot in op.inputs.keys() - known)
        allowed = op_type.only
    elif op.type in _NESTING:
        allowed = {name: (value,) for name, value in _NESTING[op.type].items()}
    else:
        if op.type not in ("feed", "fetch") and not isinstance(op, RNNDesc):
            yield op.type
        return
    for name, values in allowed.items():
        if op.attrs.get(name, values[0]) not in values:
            yield f"{op.type} with {name}={op.attrs[name]!r}"


def _in_columns(desc: BlockDesc, type: str) -> list[OpDesc]:
    ops = [op for op in desc.ops if op.type == type]
    columns = {op.attrs.get("col"): op for op in ops}
    if columns.keys() != set(range(len(ops))):
        raise ValueError(f"its {type} operators are not numbered from 0 on")
    return [columns[at] for at in range(len(ops))]


class _Importer:
    def __init__(self, source: str) -> None:
        self.program, self._source = Program(), source
        self._has_value: set[Variable] = set()
        self._numbered = UniqueNameGenerator()

    def fill(self, block: Block, desc: BlockDesc, arguments: Iterable[str] = ()) -> Block:
        for name, var in desc.vars.items():
            if var.kind not in (Kind.TENSOR, Kind.ARRAY):
                continue
            is_stored = var.persistable and var.kind == Kind.TENSOR and not block.parent
            variable = block.add((Parameter if is_stored else Variable)(block, name, var.spec))
            variable.is_array, variable.checks_feed = var.kind == Kind.ARRAY, var.checks_feed
            if is_stored:
                self._has_value.add(variable)
        self._has_value.update(_own(block, name) for name in arguments)
        with self.program.inside(block):
            for op in desc.ops:
                self._give_values_ahead(block, op)
                operator = self._operator(block, op)
                for name in filter(None, operator.inputs):
                    self.read(block, name)
                self._has_value.update(map(block.var, operator.outputs))
                block.append(operator)
        return block

    def read(self, block: Block, name: str) -> Variable:
        if (variable := block.var(name)) not in self._has_value:
            raise ValueError(f"it reads {name}, which is neither fed, stored nor computed before")
        return variable

    def _give_values_ahead(self, block: Block, op: OpDesc) -> None:
        """In Paddle an array begins empty, and a branch may be the first to write a variable."""
        names = [n for inner in op.walk() for group in inner.outputs.values() for n in group]
        names += [name for group in op.inputs.values() for name in group]
        for variable in (block.vars[name] for name in names if name in block.vars):
            is_guarded = op.type in ("while", "conditional_block")
            if variable not in self._has_value and (variable.is_array or is_guarded):
                kernel: Kernel = empty_array if variable.is_array else unwritten
                block.append(Operator("declare", kernel, (), (variable.name,), {}, self._source))
                self._has_value.add(variable)

    def _operator(self, block: Block, op: OpDesc) -> Operator:
        if isinstance(op, RNNDesc):
            return self._dynamic_rnn(op)
        if op.type == "recurrent":
            return self._static_rnn(op)
        if op.type in _NESTING:
            body = self.fill(self.program.new_block(), op.body)
            kernel, slot = (run_while, "Condition") if op.type == "while" else (run_if, "Cond")
            return guarded_operator(op.type, kernel, op.input(slot), body, self._source)
        if op.type not in BY_NAME:
            raise ValueError(f"it has a {op.type} operator inside a loop")
        op_type = BY_NAME[op.type]
        inputs = [name for slot in op_type.inputs for name in self._inputs(block, op, slot)]
        outputs = [
            name
            for slot in op_type.outputs
            for name in (
                op.outputs.get(slot.name, []) if slot.is_many else [self._output(block, op, slot)]
            )
        ]
        attrs = _attributes(op, op_type)
        if "label" in op_type.defaults:
            attrs["label"] = self._numbered(op.type)
        rank = len(block.var(inputs[0]).shape) if inputs and inputs[0] else 0
        lod = op_type.lod_rule(attrs, rank)
        return Operator(op.type, op_type.kernel, (*inputs,), (*outputs,), attrs, self._source, lod)

    def _inputs(self, block: Block, op: OpDesc, slot: Slot) -> Sequence[str | None]:
        if slot.is_many and slot.name in op.inputs:
            return op.inputs[slot.name]
        if slot.pieces and slot.pieces in op.inputs:
            pieces = tuple(self.read(block, name).name for name in op.inputs[slot.pieces])
            sizes = self._temporary(block, Spec((len(pieces),), torch.int32))
            block.append(
                Operator("concat", BY_NAME["concat"].kernel, pieces, (sizes,), {}, self._source)
            )
            return [sizes]
        if slot in BY_NAME[op.type].outputs:  # an array, which the operator changes
            return [op.output()]
        return [None if slot.is_optional and slot.name not in op.inputs else op.input(slot.name)]

    def _output(self, block: Block, op: OpDesc, slot: Slot) -> str:
        is_given = slot.name in op.outputs
        return op.output(slot.name) if is_given else self._temporary(block, Spec((), torch.float32))

    def _temporary(self, block: Block, spec: Spec) -> str:
        while block.has_var(name := self._numbered("@loaded")):
            pass
        self._has_value.add(block.add(Variable(block, name, spec)))
        return name

    def _dynamic_rnn(self, rnn: RNNDesc) -> Operator:
        arguments = (*rnn.tokens,), (*rnn.memories,), (*rnn.statics,)
        updates = tuple(memory.update for memory in rnn.memories.values())
        block, signature = self._step(rnn, arguments, updates, (*rnn.results.values(),))
        attrs = {
            "levels": tuple(level for _, level in rnn.tokens.values()),
            "starts": tuple(memory.start for memory in rnn.memories.values()),
            # Paddle's declared LoD levels are too often wrong to run a static input as plain rows.
            "per_row": (False,) * len(rnn.statics),
            "depths": (0,) * len(rnn.results),
        }
        return self._scan(
            "dynamic_rnn", run_dynamic, block, signature, rnn.sources, rnn.results, attrs
        )

    def _static_rnn(self, op: OpDesc) -> Operator:
        """A step input or an output has the same name in the block as outside it."""
        tokens, inits = op.inputs.get("inputs", []), op.inputs.get("initial_states", [])
        memories, updates = (op.attrs.get(name, ()) for name in ("ex_states", "states"))
        if not (tokens and isinstance(memories, tuple) and isinstance(updates, tuple)) or not (
            len(inits) == len(memories) == len(updates)
        ):
            raise ValueError("a recurrent operator lacks step inputs, or parts of its memories")
        computed = {n for inner in op.body.ops for names in inner.outputs.values() for n in names}
        results = tuple(name for name in op.outputs.get("outputs", []) if name in computed)
        block, signature = self._step(op, ((*tokens,), memories, ()), updates, results)
        attrs = batching(block, signature)
        return self._scan(
            "static_rnn", run_static, block, signature, [*tokens, *inits], results, attrs
        )

    def _step(
        self,
        op: OpDesc,
        arguments: tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]],
        updates: tuple[str, ...],
        outputs: tuple[str, ...],
    ) -> tuple[Block, Signature]:
        names = [name for group in arguments for name in group]
        block = self.fill(self.program.new_block(is_step=True), op.body, names)
        for name in updates + outputs:
            self.read(block, name)
        # A batch_norm names its moving statistics as outputs, even where it leaves them alone.
        if written := [name for name in block.outer_writes() if not block.var(name).persistable]:
            raise ValueError(f"a recurrent block overwrites {written[0]}, from outside it")
        return block, Signature(*arguments, block.outer_reads(*updates, *outputs), updates, outputs)

    def _scan(
        self,
        type: str,
        kernel: Kernel,
        block: Block,
        signature: Signature,
        sources: Sequence[str | None],
        results: Iterable[str],
        attrs: dict[str, Any],
    ) -> Operator:
        label = self._numbered(type)
        attrs |= {"signature": signature, "label": label, "backend": "auto"}
        attrs["step_type"] = named_step(f"{label} of {self._source}")
        inputs = (*sources, *signature.captured)
        return Operator(
            type, kernel, inputs, (*results,), attrs, self._source, "read", body=(*block.ops,)
        )


def _own(block: Block, name: str) -> Variable:
    if not block.has_var(name):
        raise ValueError(f"it does not declare {name}")
    return block.var(name)


def _attributes(op: OpDesc, op_type: OpType) -> dict[str, Any]:
    given = dict(op.attrs)
    if op.type == "fill_constant" and (text := given.get("str_value")):  # the exact value
        given["value"] = int(text) if str(text).lstrip("-").isdigit() else float(str(text))
    attrs: dict[str, Any] = {}
    for name, default in op_type.defaults.items():
        if isinstance(default, torch.Tensor):
            attrs[name] = _constant(op)
        elif name in given and isinstance(default, torch.dtype):
            attrs[name] = dtype_of(given[name])
        elif isinstance(given.get(name), int) and isinstance(default, tuple):
            attrs[name] = (given[name],)  # as the first releases wrote one axis
        elif name in given:
            if not _is_like(given[name], default):
                raise ValueError(f"the attribute {name} of {op.type} is {given[name]!r}")
            attrs[name] = type(default)(given[name]) if isinstance(default, bool) else given[name]
    return attrs


def _is_like(value: object, default: object) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, tuple) and all(isinstance(item, int) for item in value)
    return isinstance(value, {float: (int, float), str: str}.get(type(default), int))  # type: ignore[arg-type]


def _constant(op: OpDesc) -> torch.Tensor:
    """The values of an `assign_value`, from whichever of its lists is not empty."""
    lists = (v for name, v in op.attrs.items() if name.endswith("_values") and isinstance(v, tuple))
    values = max(lists, key=len, default=())
    if all(isinstance(value, int) for value in values):
        return torch.tensor(values, dtype=torch.int64)
    return torch.tensor([*map(float, values)], dtype=torch.float64)
