"""ONNX Runtime's LSTM operator, given `sequence_lens`. It does inference only."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers.problem import Answer, Problem, Weights
from benchmarks.timing import Effort, race


def solve(problem: Problem, mode: str, effort: Effort, threads: int) -> Answer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = onnxruntime.InferenceSession(_model(problem.weights), options, ["CPUExecutionProvider"])
    feeds = [{"x": x, "lengths": lengths.astype(np.int32)} for x, lengths in problem.batches]

    def run() -> list[np.ndarray]:
        return [model.run(None, feed)[0] for feed in feeds]

    return Answer(race({mode: run}, effort)[mode] / len(feeds), run()[0].squeeze(1))


def _model(weights: Weights) -> bytes:
    width = weights.hidden.shape[1]
    w, r, bias = map(in_onnx_order, weights)
    constants = {"w": w, "r": r, "b": np.concatenate([bias, np.zeros_like(bias)], axis=1)}
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", *constants, "lengths"], ["y"], hidden_size=width)],
        "lstm",
        [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, ["steps", "batch", width]),
            helper.make_tensor_value_info("lengths", TensorProto.INT32, ["batch"]),
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["steps", 1, "batch", width])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    # Versions are named, since onnx defaults to newer ones than its runtime can read.
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def in_onnx_order(gates: np.ndarray) -> np.ndarray:
    i, f, g, o = np.split(gates, 4)
    return np.concatenate([i, o, f, g])[None]
