"""Replaying a time loop as a CUDA graph, when a batch has lengths that were seen before."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable

import torch

from unpadded.backends.triton.body import Inputs, Outputs
from unpadded.backends.triton.stepwise.time_loop import TimeLoop

# Each graph holds all the memory of its call.
_MOST_GRAPHS, _MOST_SEEN = 4, 256


def is_wanted() -> bool:
    """Only on request, since no card has run this."""
    asked = os.environ.get("UNPADDED_CUDA_GRAPHS") or "0"
    if asked not in ("0", "1"):
        raise ValueError(f"UNPADDED_CUDA_GRAPHS must be 0 or 1, but is {asked!r}.")
    return asked == "1"


def capture(loop: TimeLoop) -> Callable[[], None]:
    """A way to run `loop` again. In the interpreter, which has no graphs, that is `run` itself."""
    loop.run()  # so that Triton compiles and loads every kernel outside the capture
    device = loop.inputs.device
    if device.type != "cuda":
        return loop.run
    graph = torch.cuda.CUDAGraph()
    # A data loader's thread may pin memory meanwhile, which the default mode takes for an error.
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            loop.run()
    return graph.replay


class Replays:
    """The graphs of one loop. Lengths are captured at their second call: most never have one."""

    def __init__(self, prepare: Callable[[Inputs], TimeLoop]) -> None:
        self._prepare, self._lock = prepare, threading.Lock()
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[TimeLoop, Callable[[], None]]] = {}

    def run(self, inputs: Inputs) -> Outputs | None:
        """The results, or `None` for lengths that are new."""
        key = _key(inputs)
        with self._lock:
            if key in self._graphs:
                loop, replay = self._graphs.pop(key)
                for node, tensor in inputs.tensors.items():
                    loop.inputs.tensors[node].copy_(tensor)
            elif key in self._seen:
                own = {node: tensor.clone() for node, tensor in inputs.tensors.items()}
                replay = capture(loop := self._prepare(inputs._replace(tensors=own)))
            else:
                if len(self._seen) == _MOST_SEEN:
                    self._seen.clear()
                self._seen.add(key)
                return None
            self._graphs[key] = loop, replay  # last, as the most recently used
            if len(self._graphs) > _MOST_GRAPHS:
                del self._graphs[oldest := next(iter(self._graphs))]
                self._seen.discard(oldest)
            replay()
            # The next replay overwrites them, and a backward pass may need them for longer.
            return Outputs(*([tensor.clone() for tensor in part] for part in loop.outputs()))


def _key(inputs: Inputs) -> Hashable:
    """All that a graph has fixed. Two streams must not share its memory."""
    sizes, sequences, device, _ = inputs
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    modes = torch.backends.cuda.matmul.fp32_precision, torch.is_inference_mode_enabled()
    return tuple(sizes), sequences, device, stream, modes
