"""Telling `table[ragged]` from a loop over the sequences.

torch unpacks an index that has a length under 32 and tensors for items into a tuple, before it
looks for `__torch_function__`. `table[ids]` would become `table[ids[0], ids[1]]`, and give a wrong
answer with only a deprecation warning. The one sign of it is the instruction that is running.
"""

import dis
from types import FrameType

_NB_SUBSCR = 26  # From Python 3.14 on, a subscript is this argument of BINARY_OP.


def is_subscripting(frame: FrameType | None) -> bool:
    """Whether `frame` is in the middle of `a[b]` or `a[b] = c`."""
    if frame is None:
        return False
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    name = dis.opname[opcode]
    is_new_form = name == "BINARY_OP" and argument == _NB_SUBSCR
    return is_new_form or name in ("BINARY_SUBSCR", "STORE_SUBSCR")
