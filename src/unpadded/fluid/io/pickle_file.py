"""`.pdparams` and `.pdopt` files: pickles of `{name: array}`.

`pickle` is not used in either direction. To read, even a restricted unpickler allocates what the
file declares and hands NumPy unchecked state, so the opcodes are interpreted here into inert
tuples. To write, NumPy 2 would name modules that the NumPy of a Paddle 1.8 installation lacks.
"""

from __future__ import annotations

import math
import pickletools
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpadded.fluid.io.tensor_file import MOST_AXES

_ARRAY = ("numpy.core.multiarray _reconstruct", "numpy._core.multiarray _reconstruct")
_GLOBALS = {*_ARRAY, "numpy ndarray", "numpy dtype", "_codecs encode", "__builtin__ bytes"}
_FROM_BUFFER = ("numpy.core.numeric _frombuffer", "numpy._core.numeric _frombuffer")  # protocol 5
_GLOBALS |= {*_FROM_BUFFER, "builtins bytes"}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"}
_LITERALS |= {"INT", "LONG", "STRING", "UNICODE", "BINUNICODE8", "BINBYTES8", "BYTEARRAY8"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def encode(arrays: Mapping[str, NDArray[Any]]) -> Iterator[bytes]:
    """Protocol 2, as Paddle writes it."""
    yield b"\x80\x02}"
    for name, array in arrays.items():
        dtype = array.dtype.newbyteorder("<")
        shape = b"(" + b"".join(b"J" + struct.pack("<i", size) for size in array.shape) + b"t"
        yield _text(name) + b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85"
        yield _bytes(b"b") + b"\x87R(K\x01" + shape
        yield b"cnumpy\ndtype\n" + _text(dtype.str[1:]) + b"\x89\x88\x87R"
        yield b"(K\x03" + _text(dtype.str[0]) + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        yield b"\x89" + _bytes(array.astype(dtype, copy=False).tobytes()) + b"tbs"
    yield b"."


def _text(text: str) -> bytes:
    encoded = text.encode()
    return b"X" + struct.pack("<I", len(encoded)) + encoded


def _bytes(data: bytes) -> bytes:
    return b"c_codecs\nencode\n" + _text(data.decode("latin1")) + _text("latin1") + b"\x86R"


@dataclass(eq=False)
class _Call:
    """A call that the file asks for. It is only ever looked at."""

    function: str
    arguments: Any = None
    state: Any = None


def decode(data: bytes) -> dict[str, NDArray[Any]]:
    try:
        found = _interpret(data)
    except (IndexError, KeyError, TypeError, AttributeError, OverflowError):
        raise ValueError("its opcodes do not build a dict of arrays") from None
    if not isinstance(found, dict):
        raise ValueError("it does not hold a dict")
    # A file can name one payload many times, so each is converted once.
    payloads: dict[int, bytes] = {}
    return {name: _array(name, call, payloads) for name, call in found.items()}


def _interpret(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> tuple[Any, ...]:
        items, stack[start:] = tuple(stack[start:]), []
        return items

    for opcode, argument, _ in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT":
                stack.append({})
            case "DICT" if marks.pop() == len(stack):
                stack.append({})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop_from(marks.pop() if name == "TUPLE" else -int(name[-1])))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                function = argument if name == "GLOBAL" else " ".join(pop_from(-2))
                if function not in _GLOBALS:
                    raise ValueError(f"it refers to {function!r}, which is no part of an array")
                stack.append(_Call(function))
            case "REDUCE":
                arguments = stack.pop()
                stack.append(_Call(stack.pop().function, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "SETITEM" | "SETITEMS":
                items = pop_from(marks.pop() if name == "SETITEMS" else -2)
                if not all(isinstance(key, str) for key in items[::2]):
                    raise ValueError("a key of its dict is not a name")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case _:
                raise ValueError(f"it uses the opcode {name}, which no dict of arrays needs")
    return stack.pop()


def _array(name: str, call: object, payloads: dict[int, bytes]) -> NDArray[Any]:
    match call:
        case _Call(function, (data, kind, sizes, layout)) if function in _FROM_BUFFER:
            call = _Call(_ARRAY[0], None, (1, sizes, kind, layout == "F", data))
    match call:
        case _Call(
            function,
            _,
            (
                1,
                tuple(shape),
                _Call("numpy dtype", (str(code), _, _), (3, str(order), *_)),
                is_fortran,
                data,
            ),
        ) if (
            function in _ARRAY
            and re.fullmatch(r"[<>|](b1|u1|i[1248]|f[248])", order + code)
            and len(shape) <= MOST_AXES
            and all(type(size) is int and 0 <= size < 2**63 for size in shape)
        ):
            dtype, values = np.dtype(order + code), _payload(name, data, payloads)
            if len(values) != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"{name} has shape {list(shape)}, but {len(values)} bytes")
            return np.frombuffer(values, dtype).reshape(shape, order="F" if is_fortran else "C")
    raise ValueError(f"{name} is not an array of numbers")


def _payload(name: str, data: object, payloads: dict[int, bytes]) -> bytes | bytearray:
    match data:
        case bytes() | bytearray():
            return data
        case _Call("__builtin__ bytes" | "builtins bytes", ()):
            return b""
        # Python 2 wrote bytes as a string.
        case str(text) | _Call("_codecs encode", (str(text), "latin1")):
            if id(text) not in payloads:
                payloads[id(text)] = text.encode("latin1")
            return payloads[id(text)]
    raise ValueError(f"the values of {name} are not bytes")
