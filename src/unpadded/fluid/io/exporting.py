"""From a `Program` to the operators that Paddle would store for it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from unpadded.fluid.framework import Program
from unpadded.fluid.io.program_desc import BlockDesc, Kind, OpDesc, VarDesc
from unpadded.fluid.io.while_rnn import Memory, RNNDesc, crossing, loop_around, unfold
from unpadded.fluid.layers.arrays import empty_array
from unpadded.fluid.layers.inputs import unwritten
from unpadded.fluid.layers.loops import run_if, run_while
from unpadded.fluid.layers.step import Signature, run_static
from unpadded.fluid.op_types import BY_KERNEL, BY_NAME, Slot
from unpadded.fluid.operators import Operator, for_inference
from unpadded.fluid.plan import prune
from unpadded.fluid.unique_name import UniqueNameGenerator
from unpadded.fluid.variable import Variable

_NOT_SAVED = {"label", "return_softmax"}  # a loaded operator has a new label, and all its outputs
_LISTS = {torch.float32: "fp32_values", torch.int32: "int32_values", torch.int64: "int64_values"}


def to_desc(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> BlockDesc:
    """The forward pass from `feeds` to `fetches`. What to store with it is persistable."""
    block = program.global_block()
    operators, stored, _ = prune(program, for_inference(block.ops), feeds, fetches, False)
    exporter, desc = _Exporter(program), BlockDesc()
    desc.vars["feed"] = VarDesc(kind=Kind.FEEDS, persistable=True)
    desc.vars["fetch"] = VarDesc(kind=Kind.FETCHES, persistable=True)
    for at, name in enumerate(feeds):
        desc.emit("feed", name, {"col": at}, X="feed")
    exporter.fill(desc, operators, [*feeds, *stored], frozenset())
    for at, name in enumerate(fetches):
        desc.emit("fetch", "fetch", {"col": at}, X=name)
    for name in stored:
        desc.vars[name].persistable = True
    return desc


class _Exporter:
    def __init__(self, program: Program) -> None:
        self._program, self._stems = program, UniqueNameGenerator("@saved_")

    def fill(
        self,
        desc: BlockDesc,
        operators: Sequence[Operator],
        own: Sequence[str],
        outer: frozenset[str],
    ) -> BlockDesc:
        """`own` are the variables that the block is given, and `outer` those that it can see."""
        computed = [name for op in operators for name in op.outputs if name not in outer]
        for name in (*own, *computed):
            variable = self._variable(name, is_inner=bool(outer))
            kind = Kind.ARRAY if variable.is_array else Kind.TENSOR
            desc.vars[name] = VarDesc(variable.spec, kind, checks_feed=variable.checks_feed)
        visible = outer | desc.vars.keys()
        for operator in operators:
            if operator.body is not None:
                self._nested(desc, operator, operator.body, visible)
            elif operator.kernel is BY_NAME["log_softmax"].kernel:
                _log_softmax(desc, operator, self._stems("op"))
            elif operator.kernel not in (empty_array, unwritten):
                desc.ops.append(self._plain(desc, operator))
        return desc

    def _variable(self, name: str, is_inner: bool) -> Variable:
        # A loaded StaticRNN has inner variables with the names of outer ones.
        blocks = self._program.blocks
        return next(b.vars[name] for b in (blocks[::-1] if is_inner else blocks) if name in b.vars)

    def _plain(self, desc: BlockDesc, operator: Operator) -> OpDesc:
        if operator.kernel not in BY_KERNEL:
            raise NotImplementedError(
                f"An inference model cannot hold the {operator.type} built at {operator.origin}"
            )
        op_type, stem = BY_KERNEL[operator.kernel], self._stems("op")
        inputs = dict(_by_slot(op_type.inputs, operator.inputs))
        for slot in {*op_type.inputs} & {*op_type.outputs}:
            del inputs[slot.name]  # an array, which Paddle names only as the output
        outputs = dict(_by_slot(op_type.outputs, operator.outputs))
        for name in (*(slot.name for slot in op_type.outputs), *op_type.scratch):
            outputs[name] = outputs.get(name) or [desc.declare(stem)]
        attrs = {**op_type.defaults, **operator.attrs}
        attrs = {name: value for name, value in attrs.items() if name not in _NOT_SAVED}
        return OpDesc(op_type.name, inputs, outputs, _as_paddle_keeps(op_type.name, attrs))

    def _nested(
        self, desc: BlockDesc, operator: Operator, body: Sequence[Operator], visible: frozenset[str]
    ) -> None:
        stem = self._stems("block")
        if operator.kernel in (run_while, run_if):
            block, condition = self.fill(BlockDesc(), body, (), visible), operator.attrs["names"][0]
            op = loop_around(block, condition, desc.declare(stem, Kind.SCOPES))
            if operator.kernel is run_if:
                inputs = {"Cond": [condition], "Input": op.inputs["X"]}
                outputs = {"Out": op.outputs["Out"], "Scope": op.outputs["StepScopes"]}
                op = OpDesc(
                    "conditional_block", inputs, outputs, {"is_scalar_condition": True}, block
                )
            desc.ops.append(op)
            return
        signature: Signature = operator.attrs["signature"]
        block = self.fill(BlockDesc(), body, signature.arguments, visible - {*operator.outputs})
        sources, inits, statics, _ = signature.split(operator.inputs)
        results = dict(zip(operator.outputs, signature.outputs, strict=True))
        if operator.kernel is run_static:
            desc.ops.append(_recurrent(desc, block, signature, sources, inits, results, stem))
            return
        memories = map(Memory, inits, operator.attrs["starts"], signature.updates)
        rnn = RNNDesc("dynamic_rnn", {}, {}, block=block, results=results)
        rnn.tokens.update(
            zip(signature.tokens, zip(sources, operator.attrs["levels"], strict=True), strict=True)
        )
        rnn.memories.update(zip(signature.memories, memories, strict=True))
        rnn.statics.update(zip(signature.statics, statics, strict=True))
        unfold(rnn, desc, stem)


def _log_softmax(desc: BlockDesc, operator: Operator, stem: str) -> None:
    """Paddle 1.8 has no such operator, and the log of its softmax can underflow."""
    new, x = partial(desc.declare, stem), str(operator.inputs[0])
    along = {"dim": (operator.attrs.get("axis", -1),), "keep_dim": True}
    x = desc.emit("elementwise_sub", new(), X=x, Y=desc.emit("reduce_max", new(), along, X=x))
    total = desc.emit("reduce_sum", new(), along, X=desc.emit("exp", new(), X=x))
    desc.emit("elementwise_sub", operator.outputs[0], X=x, Y=desc.emit("log", new(), X=total))


def _recurrent(
    outer: BlockDesc,
    block: BlockDesc,
    signature: Signature,
    sources: list[str],
    inits: list[str],
    results: dict[str, str],
    stem: str,
) -> OpDesc:
    """A step input or an output must have the same name in the block as outside it."""
    for token, source in zip(signature.tokens, sources, strict=True):
        if token != source:
            spec = block.vars[token].spec
            outer.vars[outer.emit("assign", token, X=source)] = VarDesc(
                spec._replace(shape=(-1, *spec.shape))
            )
    for result, name in results.items():
        if result != name:
            spec = outer.vars[result].spec
            block.vars[block.emit("assign", result, X=name)] = VarDesc(
                spec._replace(shape=spec.shape[1:])
            )
    inputs = {
        "inputs": [*signature.tokens],
        "initial_states": inits,
        "parameters": crossing(block)[0],
    }
    outputs = {"outputs": [*results], "step_scopes": [outer.declare(stem, Kind.SCOPES)]}
    attrs: dict[str, Any] = {"is_train": False, "has_states": bool(inits)}
    if inits:
        attrs |= {"ex_states": signature.memories, "states": signature.updates}
    return OpDesc("recurrent", inputs, outputs, attrs, block)


def _by_slot(slots: Sequence[Slot], names: Sequence[str | None]) -> Iterator[tuple[str, list[str]]]:
    for at, slot in enumerate(slots):
        if given := [*filter(None, names[at : None if slot.is_many else at + 1])]:
            yield slot.name, given


def _as_paddle_keeps(type: str, attrs: dict[str, Any]) -> dict[str, Any]:
    if type == "strided_slice":  # Paddle crashes without these
        attrs["infer_flags"] = (1,) * len(attrs["axes"])
    # A float attribute has 32 bits, so constants that may need more are written as text.
    if type == "fill_constant":
        value = attrs["value"]
        attrs.update(value=float(value), str_value=repr(value) if math.isfinite(value) else "")
    if type == "assign_value":
        values = attrs.pop("values").to(attrs["dtype"]).tolist()
        if attrs["dtype"] == torch.float64:
            values = [*map(repr, values)]
        attrs[_LISTS.get(attrs["dtype"], "other_values")] = values
    return attrs
