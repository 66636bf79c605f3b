"""The model of docs/deployment.md, down each road."""

import ctypes
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks.machine import threads
from benchmarks.passes import MODES, race_passes
from benchmarks.report.table import Row, Table, duration, speed_up_row
from benchmarks.timing import Effort, race, repeated
from benchmarks.workloads import WORKLOADS

_INPUTS, _WIDTH, _FRAMES = 16, 64, 1000
_ANY_SIZE = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC), {0: torch.export.Dim.DYNAMIC})
_STREAM = Path(__file__).parents[1] / "examples" / "stream.c"


class _Encoder(nn.Module):
    def __init__(self, inputs: int = _INPUTS, width: int = _WIDTH) -> None:
        super().__init__()
        self.cell, self.width = up.nn.LayerNormGRUCell(inputs, width), width

    def forward(self, padded: Tensor, lengths: Tensor) -> Tensor:
        xs = up.Ragged.from_padded(padded, lengths)
        return up.scan(self.cell, xs, padded.new_zeros(padded.shape[0], self.width))[0].sum(1)


def _batch(lengths: list[int], inputs: int = _INPUTS) -> tuple[Tensor, Tensor]:
    return torch.randn(len(lengths), max(lengths), inputs), torch.tensor(lengths)


@threads(1)
@torch.no_grad()
def roads(effort: Effort) -> Table:
    model, batch = _Encoder().eval(), _batch(WORKLOADS["words"].draw(effort.first_seed))
    xs, init = up.Ragged.from_padded(*batch), torch.zeros(len(batch[1]), _WIDTH)
    frozen = up.compile(model.cell, xs[0], init).freeze()
    with tempfile.TemporaryDirectory() as name:
        files = {
            kind: Path(name, f"cell.{kind}") for kind in ("pt2", "aoti.pt2", "onnx", "step", "o")
        }
        program = torch.export.export(model, batch, dynamic_shapes=_ANY_SIZE)
        program.example_inputs, example = None, program.example_inputs  # which would be saved too
        torch.export.save(program, files["pt2"])
        program.example_inputs = example
        torch._inductor.aoti_compile_and_package(program, package_path=str(files["aoti.pt2"]))
        torch.onnx.export(
            model,
            batch,
            files["onnx"],
            dynamic_shapes=_ANY_SIZE,
            external_data=False,
            verbose=False,
        )
        frozen.save(files["step"])
        frozen.export_c(name, "cell")
        runs = {
            "Python": (partial(model, *batch), None),
            "`torch.compile`": (partial(torch.compile(model, fullgraph=True), *batch), None),
            "`torch.export`": (partial(torch.export.load(files["pt2"]).module(), *batch), "pt2"),
            "AOTInductor": (
                partial(torch._inductor.aoti_load_package(files["aoti.pt2"]), *batch),
                "aoti.pt2",
            ),
            "ONNX Runtime": (_in_onnx_runtime(files["onnx"], batch), "onnx"),
            "A frozen step": (partial(up.scan, frozen, xs, init), "step"),
            "C": (_in_c(Path(name), xs, init), "o"),
        }
        took = race({road: run for road, (run, _) in runs.items()}, effort)
        frame = repeated(partial(frozen, xs[0][:1], init[:1]), _FRAMES)
        frames = {"A frozen step": race({"": frame}, effort)[""] / _FRAMES, "C": _frame_in_c(name)}
        rows = []
        for road, (_, kind) in runs.items():
            size = f"{files[kind].stat().st_size / 1e3:.0f} kB" if kind else ""
            each = duration(frames[road]) if road in frames else ""
            rows.append(Row(road, [duration(took[road]), each, size]))
    return Table(["Road", "A batch", "A frame", "File"], rows)


def _in_onnx_runtime(path: Path, batch: tuple[Tensor, Tensor]) -> partial:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {"padded": batch[0].numpy(), "lengths": batch[1].numpy()}
    return partial(onnxruntime.InferenceSession(path, options).run, None, feed)


def _in_c(folder: Path, xs: up.Ragged, init: Tensor) -> partial:
    subprocess.run(["cc", "-shared", "cell.o", "-lm", "-o", "cell.so"], cwd=folder, check=True)
    library, (sequences, tokens) = ctypes.CDLL(folder / "cell.so"), (len(xs), len(xs.values))
    nbytes = library.cell_workspace_bytes(*map(ctypes.c_int64, (sequences, tokens)))
    arrays = xs.offsets, xs.values, init.clone(), torch.empty(tokens, _WIDTH), torch.empty(nbytes)
    run = partial(
        library.cell_scan, *map(ctypes.c_int64, (sequences, *map(Tensor.data_ptr, arrays)))
    )
    run.arrays = arrays  # which must outlive it
    return run


def _frame_in_c(folder: str) -> float:
    build = ["cc", "-O2", "-I.", _STREAM, "cell.o", "-lm", "-o", "stream"]
    subprocess.run(build, cwd=folder, check=True)
    printed = subprocess.check_output(["./stream"], cwd=folder, text=True)
    return float(re.search(r"([\d.]+) us", printed)[1]) / 1e6


def whole_graphs(effort: Effort) -> Table:
    rows = []
    for name in ("words", "spelling"):
        workload = WORKLOADS[name]
        model = _Encoder(workload.width, workload.width)
        batch = _batch(workload.draw(effort.first_seed), workload.width)
        torch.compiler.reset()
        graph = torch.compile(model, fullgraph=True, dynamic=True)
        passes = [{"graph": partial(graph, *batch), "outside": partial(model, *batch)}]
        for mode, is_training in MODES.items():
            inside, outside = race_passes(passes, is_training, effort).values()
            rows.append(speed_up_row(f"{name}, {mode}", [inside, outside], outside / inside, 1))
    return Table(["Case", "In the graph", "Outside", "Speed-up"], rows)
