"""What the operator in a torch graph runs, and the text that an exported graph carries it in."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unpadded.compiler.ir import Node, Rate, build
from unpadded.compiler.stage import Backward, Loop
from unpadded.export.fields import name_of, trusted_dtype
from unpadded.export.graph import decode_nodes, encode_graph

VERSION = 1


@dataclass(frozen=True, eq=False)
class GraphProgram:
    """The forward loop's results are the last states, the ys, and perhaps an error flag."""

    name: str
    forward: Loop
    features: Sequence[Sequence[int]]  # of a row of each state and each y
    nonempty: Sequence[int]  # the ragged axes that must have a position in every sequence
    # From which results have a gradient. It is None if the program is for inference.
    backward: Callable[[tuple[bool, ...]], Backward] | None = None
    differentiable: Sequence[int] = ()  # the inputs that it was compiled to give gradients for
    digest: str | None = None  # of the weights, if they are frozen, and so can be packed once
    checks: Sequence[str] = ()  # the lines that may set the flag

    @property
    def has_error_flag(self) -> bool:
        return len(self.forward.states) + len(self.forward.emitted) > len(self.features)


def to_text(program: GraphProgram) -> str:
    """Its one backward loop is for when every result has a gradient."""
    document = {
        "version": VERSION,
        "name": program.name,
        "forward": _encode_loop(program.forward),
        "features": [list(shape) for shape in program.features],
        "nonempty": list(program.nonempty),
        "differentiable": list(program.differentiable),
        "digest": program.digest,
        "checks": list(program.checks),
    }
    if program.backward:
        loop, *links = program.backward((True,) * (len(program.features) + program.has_error_flag))
        document["backward"] = [_encode_loop(loop), *links]
    return json.dumps(document, separators=(",", ":"))


def from_text(text: str) -> GraphProgram:
    document = json.loads(text)
    if document["version"] != VERSION:
        raise ValueError(
            f"This graph holds a scan of format {document['version']}, and this release reads "
            f"format {VERSION}. Upgrade unpadded."
        )
    fields = {key: document[key] for key in ("features", "nonempty", "differentiable", "digest")}
    fields["checks"] = document.get("checks", ())
    program = GraphProgram(document["name"], _decode_loop(document["forward"], False), **fields)
    if "backward" not in document:
        return program
    loop, *links = document["backward"]
    backward = Backward(_decode_loop(loop, True), *links)
    return replace(program, backward=lambda given: backward)


def _encode_loop(loop: Loop) -> dict[str, Any]:
    given = [*loop.inputs, *(loop.saved if loop.is_backward else ())]
    parts = [loop.states, loop.next_states, loop.emitted, loop.sums, loop.saved]
    nodes, numbers = encode_graph(given, [node for part in parts for node in part])
    rest = iter(numbers)
    return {
        "given": [[n.size, name_of(n.dtype), int(n.rate), n.ragged_axis] for n in given],
        "inputs": len(loop.inputs),
        "nodes": nodes,
        "parts": [[next(rest) for _ in part] for part in parts],
    }


def _decode_loop(document: dict[str, Any], is_backward: bool) -> Loop:
    given: list[Node] = [
        build.placeholder(f"input {at}", size, trusted_dtype(dtype), Rate(rate), axis)
        for at, (size, dtype, rate, axis) in enumerate(document["given"])
    ]
    nodes = decode_nodes(given, document["nodes"])
    states, next_states, emitted, sums, saved = ([nodes[at] for at in p] for p in document["parts"])
    inputs = given[: document["inputs"]]
    return Loop(inputs, states, next_states, emitted, sums, saved, is_backward)
