"""Telling a check from a branch: `assert ok` and `if bad: raise` go on in only one way.

That way is compiled, with a flag that is set wherever the step would have taken the other. The
bytecode only picks the way. Were it misread, the flag would still send the batch to the eager loop.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_KEEP_THE_TOP = ("TO_BOOL", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "DUP_TOP")
_ARITHMETIC = ("LOAD_", "STORE_FAST", "BINARY_", "UNARY_NEGATIVE", "SWAP", "COPY", "DUP_", "ROT_")


def passing_answer(subject: object = None, is_number: bool = False) -> bool | None:
    """The truth that the step is asking torch for, if the opposite one would make it raise.

    It may be that of a tensor, the `subject`. With `is_number`, the step is asking for a number,
    and the answer is that of the comparison that follows.
    """
    frame = sys._getframe(1)
    while frame.f_back and _is_intercepting(frame):
        frame = frame.f_back
    if frame.f_globals.get("__name__") == "torch.distributions.constraints":
        return True  # where a false one is returned, for the distribution to raise
    code, start = _instructions(frame.f_code), _resumption(frame)
    if is_number:
        while code[start].opname.startswith(_ARITHMETIC):
            start += 1
        if code[start].opname != "COMPARE_OP":
            return None
        start += 1
    names = [name for name, x in frame.f_locals.items() if subject is not None and x is subject]
    if_true, if_false = (
        _must_raise(frame, _Point(start, truth, frozenset((name, truth) for name in names)))
        for truth in (True, False)
    )
    return None if if_true == if_false else if_false


def _is_intercepting(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_mode = frame.f_code.co_name == "__torch_function__" or module == "torch.overrides"
    return is_mode or module.startswith(__name__.rpartition(".")[0])


class _Point(NamedTuple):
    """An instruction, and the truths that are known on reaching it."""

    at: int
    top: bool | None  # of the stack
    variables: frozenset[tuple[str, bool]] = frozenset()


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _position(code: list[dis.Instruction], offset: int) -> int:
    """`offset` may lie in the cache that follows an instruction."""
    return sum(each.offset <= offset for each in code) - 1


def _resumption(frame: FrameType) -> int:
    """The first instruction that has what the frame is waiting for on top of its stack."""
    code = _instructions(frame.f_code)
    at = _position(code, frame.f_lasti)
    if code[at].opcode in _JUMPS or code[at].opname == "UNARY_NOT":
        return at
    return at + 1 + (code[at].opname == "PRECALL")


def _must_raise(frame: FrameType, start: _Point) -> bool:
    code, pending, seen, raises = _instructions(frame.f_code), [start], set[_Point](), False
    while pending:
        if (point := pending.pop()) in seen:
            continue
        seen.add(point)
        name, caller = code[point.at].opname, frame.f_back
        if name == "RETURN_VALUE" and point.top is not None and caller:
            if not _must_raise(caller, _Point(_resumption(caller), point.top)):
                return False
        elif name.startswith(("RETURN_", "YIELD_")):
            return False
        elif name not in ("RAISE_VARARGS", "RERAISE"):
            pending += _successors(code, point)
            continue
        raises = True
    return raises


def _successors(code: list[dis.Instruction], point: _Point) -> Iterator[_Point]:
    (at, top, variables), name = point, code[point.at].opname
    if code[at].opcode not in _JUMPS:
        yield _executed(code, point)
        return
    target = _position(code, code[at].argval)
    if "TRUE" in name or "FALSE" in name:
        jumps_if, was_copied = "TRUE" in name, _has_copied(code, at)
        kept = top if was_copied else None
        if top is not (not jumps_if):
            yield _Point(target, top if name.endswith("_OR_POP") else kept, variables)
        if top is not jumps_if:
            yield _Point(at + 1, kept, variables)
    elif name.startswith("JUMP") and "_IF_" not in name:
        yield _Point(target, top, variables)
    else:
        yield from (_Point(to, None, variables) for to in (target, at + 1))


def _executed(code: list[dis.Instruction], point: _Point) -> _Point:
    each, top, known = code[point.at], point.top, dict(point.variables)
    if each.opname == "UNARY_NOT":
        top = None if top is None else not top
    elif uses := re.findall("(LOAD|STORE)_FAST", each.opname):  # one instruction may do two
        names = each.argval if len(uses) > 1 else [each.argval]
        for use, name in zip(uses, names, strict=True):
            if use == "LOAD":
                top = known.get(name)
                continue
            known.pop(name, None)
            known |= {} if top is None else {name: top}
            top = top if len(uses) == 1 and _has_copied(code, point.at) else None
    elif each.opname not in _KEEP_THE_TOP and (each.opname, each.arg) != ("COPY", 1):
        top = None
    return _Point(point.at + 1, top, frozenset(known.items()))


def _has_copied(code: list[dis.Instruction], at: int) -> bool:
    """Whether the two values on top of the stack are the same, on reaching this instruction."""
    before = code[at - 1 - (code[at - 1].opname == "TO_BOOL")]
    return (before.opname, before.arg) in (("COPY", 1), ("DUP_TOP", None))
