"""A frozen LSTM cell against ONNX Runtime's LSTM operator, with the same weights."""

import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import unpadded as up
from benchmarks.cells import Pair
from benchmarks.machine import threads
from benchmarks.peers.onnx_lstm import in_onnx_order
from benchmarks.report.table import Row, Table, duration, speed_up_row, times
from benchmarks.timing import Effort, race, repeated

# For each width, number of streams, and steps in a call.
_TARGETS = {
    (64, 1, 1): 1.2,
    (256, 1, 1): 1.3,
    (1024, 1, 1): 1.0,
    (256, 64, 1): 1.1,
    (256, 16, 20): 1.1,
    (40, 1, 512): 1.5,
}


def _step(cell: nn.LSTMCell, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
    h, c = cell(x, state)
    return h, (h, c)


@threads(1)
@torch.no_grad()
def measure(effort: Effort) -> Table:
    rows = []
    for (width, streams, steps), target in _TARGETS.items():
        cell, xs = nn.LSTMCell(width, width), torch.randn(streams, steps, width)
        step, state = partial(_step, cell), tuple(0.5 * torch.randn(2, streams, width))
        exact = up.scan(step, xs, state, backend="eager")[1][0]
        arrays = xs.transpose(0, 1).contiguous(), state[0][None], state[1][None]
        feed = {name: tensor.numpy() for name, tensor in zip("xhc", arrays, strict=True)}
        calls = max(3, int(2e8 / (8 * width**2 * streams * steps + 1e6)))
        for precision, session in _sessions(cell).items():
            frozen = up.compile(step, xs[:, 0], state).freeze(precision)
            call = (frozen, xs[:, 0]) if steps == 1 else (up.scan, frozen, xs)
            runs = {"ours": partial(*call, state), "peer": partial(session.run, None, feed)}
            ours, peer = race({k: repeated(run, calls) for k, run in runs.items()}, effort).values()
            lasts = (torch.as_tensor(run()[1][0]) for run in runs.values())
            errors = ", ".join(f"{(h - exact).square().mean().sqrt():.0e}" for h in lasts)
            case = f"width {width}, {streams} x {steps}, {precision}"
            row = speed_up_row(case, [ours / calls, peer / calls], peer / ours, target)
            rows.append(row._replace(figures=[errors, *row.figures]))
    return Table(["Case", "Errors", "unpadded", "ONNX Runtime", "Speed-up"], rows)


@threads(1)
def on_two_threads(effort: Effort) -> Table:
    rows, calls = [], 2000
    for width in (64, 128, 256, 512):
        x = torch.randn(1, width)
        frozen = up.compile(partial(_step, nn.LSTMCell(width, width)), x, (x, x)).freeze()
        serve = repeated(partial(frozen, x, (x, x)), calls)
        with ThreadPoolExecutor(2) as pool:

            def both(serve=serve, pool=pool) -> None:
                for future in [pool.submit(serve), pool.submit(serve)]:
                    future.result()

            one, two = race({"one": serve, "two": both}, effort).values()
        figures = [duration(one / calls), duration(two / calls / 2), times(2 * one / two)]
        rows.append(Row(f"width {width}", figures))
    return Table(["Case", "One thread", "Two threads", "Gain"], rows)


def _sessions(cell: nn.LSTMCell) -> dict[str, onnxruntime.InferenceSession]:
    w, r, *biases = (torch.from_numpy(in_onnx_order(t.detach().numpy())) for t in cell.parameters())
    weights = {"w": w, "r": r, "b": torch.cat(biases, dim=1)}
    inputs, outputs = ["x", *weights, "", "h", "c"], ["y", "last h", "last c"]
    declare = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT, shape=None)
    graph = helper.make_graph(
        [helper.make_node("LSTM", inputs, outputs, hidden_size=cell.hidden_size)],
        "lstm",
        [*map(declare, "xhc")],
        [*map(declare, outputs)],
        [numpy_helper.from_array(weight.numpy(), name) for name, weight in weights.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    logging.getLogger().setLevel(logging.ERROR)  # the quantizer advises a pass that changes nothing
    with tempfile.TemporaryDirectory() as folder:
        paths = {precision: Path(folder, precision) for precision in ("float32", "int8")}
        onnx.save(model, paths["float32"])
        quantize_dynamic(paths["float32"], paths["int8"])
        return {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
