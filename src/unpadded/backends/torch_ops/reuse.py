"""Using a buffer again once its value is dead, so that a call has few windows to cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

from unpadded.backends.torch_ops.instructions import Instruction, Operand, StepBuffer


def reusing_buffers(
    instructions: Sequence[Instruction], lasting: Container[StepBuffer]
) -> Iterator[Instruction]:
    """No instruction writes into a buffer that it reads."""
    last_uses = {buffer: at for at, each in enumerate(instructions) for buffer in _buffers(each)}
    homes: dict[StepBuffer, StepBuffer] = {}
    spare: dict[Hashable, list[StepBuffer]] = defaultdict(list)

    def moved(argument: Any) -> Any:
        is_moved = isinstance(argument, Operand) and argument.buffer in homes
        return argument._replace(buffer=homes[argument.buffer]) if is_moved else argument

    for at, instruction in enumerate(instructions):
        own = [b for b in _buffers(instruction) if b not in lasting and not b.spread_axis]
        for buffer in own:
            if buffer not in homes:
                homes[buffer] = spare[_form(buffer)].pop() if spare[_form(buffer)] else buffer
        arguments = list(map(moved, instruction.arguments))
        yield instruction._replace(arguments=arguments, out=moved(instruction.out))
        for buffer in own:
            if last_uses[buffer] == at:
                spare[_form(buffer)].append(homes[buffer])


def _buffers(instruction: Instruction) -> list[StepBuffer]:
    operands = (*instruction.arguments, instruction.out)
    return list(dict.fromkeys(each.buffer for each in operands if isinstance(each, Operand)))


def _form(buffer: StepBuffer) -> Hashable:
    return buffer.node.size, buffer.node.dtype, buffer.node.ragged_axis
