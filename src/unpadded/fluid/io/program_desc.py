"""Paddle's `ProgramDesc` message, to and from a tree of plain objects."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch

from unpadded.fluid.dtypes import CODES, name_of
from unpadded.fluid.errors import OUT_OF_SCOPE
from unpadded.fluid.variable import Spec

# The fields that are used, as `name number type`. A star marks a repeated one.
_MESSAGES = {
    "Program": "blocks 1 Block*, version 4 Version",
    "Version": "version 1 int64",
    "Block": "idx 1 int32, parent_idx 2 int32, vars 3 Var*, ops 4 Op*",
    "Var": "name 1 string, type 2 Type, persistable 3 bool, need_check_feed 4 bool",
    "Type": "type 1 int32, lod_tensor 3 LoDTensor, tensor_array 4 LoDTensor",
    "LoDTensor": "tensor 1 Tensor, lod_level 2 int32",
    "Tensor": "data_type 1 int32, dims 2 int64*",
    "Op": "inputs 1 Slot*, outputs 2 Slot*, type 3 string, attrs 4 Attr*",
    "Slot": "parameter 1 string, arguments 2 string*",
    "Attr": "name 1 string, type 2 int32, i 3 int32, f 4 float, s 5 string, ints 6 int32*, "
    "floats 7 float*, strings 8 string*, b 10 bool, bools 11 bool*, block_idx 12 int32, "
    "l 13 int64, blocks_idx 14 int32*, longs 15 int64*",
}
# The field that holds an attribute, by the number of its type.
_HOLDERS = (
    "i",
    "f",
    "s",
    "ints",
    "floats",
    "strings",
    "b",
    "bools",
    "block_idx",
    "l",
    "blocks_idx",
    "longs",
)
_PLURALS = {"i": "ints", "f": "floats", "s": "strings", "b": "bools", "l": "longs"}
_DTYPES = {code: getattr(torch, name) for name, code in CODES.items()}
_VERSION, _PADDLE_2 = 1_008_005, 2_000_000
_DEEPEST = 32


class Kind(IntEnum):
    TENSOR = 7
    FEEDS = 9
    FETCHES = 10
    SCOPES = 11
    RANK_TABLE = 12
    ARRAY = 13


@dataclass
class VarDesc:
    spec: Spec = field(default=Spec((), torch.float32))
    kind: int = Kind.TENSOR
    persistable: bool = False
    checks_feed: bool = False


@dataclass(eq=False)
class OpDesc:
    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attrs: dict[str, Any] = field(default_factory=dict)
    block: BlockDesc | None = None

    def input(self, slot: str) -> str:
        return self._single(self.inputs, slot)

    def output(self, slot: str = "Out") -> str:
        return self._single(self.outputs, slot)

    @property
    def body(self) -> BlockDesc:
        if self.block is None:
            raise ValueError(f"the operator {self.type} has no block")
        return self.block

    def walk(self) -> Iterator[OpDesc]:
        yield self
        yield from self.block.walk() if self.block else ()

    def _single(self, slots: dict[str, list[str]], slot: str) -> str:
        if len(names := slots.get(slot, [])) != 1:
            raise ValueError(f"the operator {self.type} has {len(names)} variables as its {slot}")
        return names[0]


@dataclass
class BlockDesc:
    vars: dict[str, VarDesc] = field(default_factory=dict)
    ops: list[OpDesc] = field(default_factory=list)

    def walk(self) -> Iterator[OpDesc]:
        """The operators of this block and of those within it."""
        return (inner for op in self.ops for inner in op.walk())

    def emit(self, type: str, out: str, attrs: dict[str, Any] | None = None, **inputs: str) -> str:
        """Appends an operator whose one output is `Out`."""
        slots = {slot: [name] for slot, name in inputs.items()}
        self.ops.append(OpDesc(type, slots, {"Out": [out]}, attrs or {}))
        return out

    def declare(
        self, stem: str, kind: int = Kind.TENSOR, dtype: torch.dtype = torch.float32
    ) -> str:
        """A new variable. `stem` must be a name that no other block uses as a stem."""
        name = f"{stem}@{len(self.vars)}"
        self.vars[name] = VarDesc(Spec((), dtype), kind)
        return name


def dtype_of(code: object) -> torch.dtype:
    if not isinstance(code, int) or code not in _DTYPES:
        raise ValueError(f"{code!r} is not the code of a dtype")
    dtype: torch.dtype = _DTYPES[code]
    return dtype


def decode(data: bytes) -> BlockDesc:
    """The global block. Raises `ValueError` if `data` is no program."""
    program = _program_class()()
    from google.protobuf.message import DecodeError

    try:
        program.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ValueError("it is not a whole ProgramDesc") from None
    if program.version.version >= _PADDLE_2:
        raise NotImplementedError(f"This model was saved by Paddle 2 or later. {OUT_OF_SCOPE}")
    return _read_block(dict(enumerate(program.blocks)), 0, 0)


def _read_block(unread: dict[int, Any], index: object, depth: int) -> BlockDesc:
    if not isinstance(index, int) or index not in unread:
        raise ValueError(f"its block {index} is missing, or is used twice")
    if depth > _DEEPEST:
        raise ValueError(f"its blocks are nested more than {_DEEPEST} deep")
    message, block = unread.pop(index), BlockDesc()
    for var in message.vars:
        kind = var.type.type
        held = var.type.tensor_array if kind == Kind.ARRAY else var.type.lod_tensor
        spec = Spec(tuple(held.tensor.dims), dtype_of(held.tensor.data_type), held.lod_level)
        block.vars[_text(var.name)] = VarDesc(spec, kind, var.persistable, var.need_check_feed)
    for op in message.ops:
        attrs = {_text(attr.name): _read_attribute(attr) for attr in op.attrs}
        inputs, outputs = (
            {
                _text(slot.parameter): [*map(_text, slot.arguments)]
                for slot in slots
                if slot.arguments
            }
            for slots in (op.inputs, op.outputs)
        )
        inner = (
            _read_block(unread, attrs.pop("sub_block"), depth + 1) if "sub_block" in attrs else None
        )
        block.ops.append(OpDesc(_text(op.type), inputs, outputs, attrs, inner))
    return block


def _read_attribute(attr: Any) -> Any:
    if not 0 <= attr.type < len(_HOLDERS):
        raise ValueError(f"the attribute {attr.name} has the unknown type {attr.type}")
    value = getattr(attr, _HOLDERS[attr.type])
    return value if isinstance(value, (int, float, str, bytes)) else tuple(value)


def _text(given: str | bytes) -> str:
    if isinstance(given, bytes):  # which is how protobuf hands over what is not UTF-8
        raise ValueError(f"the name {given!r} is not text")
    return given


def encode(block: BlockDesc) -> bytes:
    program = _program_class()(version={"version": _VERSION})
    _write_block(program, block, -1)
    data: bytes = program.SerializeToString()
    return data


def _write_block(program: Any, block: BlockDesc, parent: int) -> int:
    index = len(program.blocks)
    message = program.blocks.add(idx=index, parent_idx=parent)
    for name, var in block.vars.items():
        kind: dict[str, Any] = {"type": int(var.kind)}
        if var.kind in (Kind.TENSOR, Kind.ARRAY):
            tensor = {"data_type": CODES[name_of(var.spec.dtype)], "dims": var.spec.shape}
            holder = "tensor_array" if var.kind == Kind.ARRAY else "lod_tensor"
            kind[holder] = {"tensor": tensor, "lod_level": var.spec.lod_level}
        message.vars.add(
            name=name, type=kind, persistable=var.persistable, need_check_feed=var.checks_feed
        )
    for op in block.ops:
        inputs, outputs = (
            [{"parameter": slot, "arguments": names} for slot, names in slots.items()]
            for slots in (op.inputs, op.outputs)
        )
        held = {name: _held(value) for name, value in op.attrs.items()}
        if op.block:
            held["sub_block"] = "block_idx", _write_block(program, op.block, index)
        attrs = [
            {"name": name, "type": _HOLDERS.index(holder), holder: value}
            for name, (holder, value) in held.items()
        ]
        message.ops.add(type=op.type, inputs=inputs, outputs=outputs, attrs=attrs)
    return index


def _held(value: Any) -> tuple[str, Any]:
    """The field that holds such a value, and the value as protobuf takes it."""
    match value:
        case torch.dtype():
            return "i", CODES[name_of(value)]
        case str():
            return "s", value
        case bool():
            return "b", value
        case numbers.Integral():
            return "i" if -(2**31) <= int(value) < 2**31 else "l", int(value)
        case tuple() | list():
            items = [*map(_held, value)]
            widest = max((holder for holder, _ in items), key="bilfs".index, default="i")
            return _PLURALS[widest], [item for _, item in items]
    return "f", float(value)


@functools.cache
def _program_class() -> Any:
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError as error:
        raise ImportError(
            "Inference models need protobuf: pip install 'unpadded[paddle]'"
        ) from error
    file = descriptor_pb2.FileDescriptorProto(name="program.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, written in map(str.split, fields.split(",")):
            kind, label = written.rstrip("*"), "REPEATED" if "*" in written else "OPTIONAL"
            types = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=int(number), label=f"LABEL_{label}", **types)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Program"))
