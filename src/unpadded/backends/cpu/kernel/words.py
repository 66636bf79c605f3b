"""Putting two terms in bfloat16 into each word, as `gemm` takes them."""

from __future__ import annotations

from unpadded.backends.cpu.codegen import BFLOAT16, INT32, Function, Type, Value
from unpadded.backends.cpu.codegen.elementwise import cast
from unpadded.backends.cpu.kernel.nests import in_vectors


def pair_rows(
    f: Function,
    source: tuple[Value, int],
    target: tuple[Value, int],
    rows: Value,
    width: int,
    element: Type,
) -> None:
    """Rows `2 * i` and `2 * i + 1` become row `i`, which may lie over them. Each array comes with
    its pitch. An odd row at the end is paired with zeros."""
    with f.loop((rows + 1) >> 1) as pair:
        first, has_second = source[0] + pair * (2 * source[1]), pair * 2 + 1 < rows
        second = has_second.select(first + source[1], first)

        def emit(index: Value | int, lanes: int) -> None:
            low, high = (
                _halfwords((row + index * (element.bits // 8)).load(element.times(lanes)))
                for row in (first, second)
            )
            (target[0] + pair * target[1] + index * 4).store(low | has_second.select(high << 16, 0))

        in_vectors(f, width, f.target.lanes(4), emit)


def _halfwords(x: Value) -> Value:
    return cast(cast(x, BFLOAT16) if x.type.is_float else x, INT32)
