"""Saving and loading inference models. `test_cases.py` runs those that Paddle saved."""

import json
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import unpadded as up
import unpadded.fluid as fluid
from tests.fluid.programs import PLACE, dense, elman, lod, noise, sequence, start
from tests.fluid.run_cases import Model, differences, fresh_program
from unpadded.fluid import layers
from unpadded.fluid.io import program_desc
from unpadded.fluid.io.program_desc import OpDesc

pytest.importorskip("google.protobuf")

CASES = Path(__file__).with_name("cases")
BY_PADDLE = CASES / "inference_dynamic_rnn.files" / "separate"
RECORDED = json.loads((CASES / "inference_dynamic_rnn.json").read_text())
QUICK = {"branches", "further_layers", "memory_init_lod", "static_rnn", "while_arrays"}


def has_plain_fetches(path):
    """Whether its first run's fetches follow from the feeds and the recorded parameters alone."""
    golden = json.loads(path.with_suffix(".json").read_text())
    runs = golden["result"].get("runs")
    return runs and golden["feeds"][0] and path.stem not in {"train_ocr_ctc", "train_adadelta"}


def load(folder, **files):
    return fluid.io.load_inference_model(folder, fluid.Executor(PLACE), **files)


def results_of(folder, labels, feed):
    with fresh_program(fluid) as (main, _):
        model = Model(fluid, {}, main)
        model.main, _, fetches = load(folder)
        model.plan = {"fetch": dict(zip(labels, fetches, strict=True))}
        return model.run(feed)["fetch"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(BY_PADDLE, tmp_path / "model")


def edit(folder, change):
    desc = program_desc.decode((folder / "__model__").read_bytes())
    change(desc)
    (folder / "__model__").write_bytes(program_desc.encode(desc))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem not in QUICK))
        for path in filter(has_plain_fetches, sorted(CASES.glob("*.py")))
    ],
)
def test_a_program_that_is_saved_and_loaded_gives_what_paddle_gave(path, tmp_path):
    golden = json.loads(path.with_suffix(".json").read_text())
    plan = runpy.run_path(str(path))["build"](fluid)
    targets = {**plan.get("fetch", {}), **({"loss": plan["loss"]} if "loss" in plan else {})}
    model = Model(fluid, {}, fluid.default_main_program())
    model.exe.run(fluid.default_startup_program())
    model.write_params(golden["params"])
    feed = golden["feeds"][0]
    fluid.io.save_inference_model(tmp_path, list(feed), list(targets.values()), model.exe)
    wanted = golden["result"]["runs"][0]["fetch"]
    assert list(differences(wanted, results_of(tmp_path, targets, feed), "")) == []


@pytest.mark.parametrize("source", ["saved again", "stored by the first release"])
def test_our_own_files_give_what_paddle_gave(source, tmp_path):
    if source == "saved again":
        program, feeds, fetches = load(BY_PADDLE)
        fluid.io.save_inference_model(tmp_path, feeds, fetches, fluid.Executor(PLACE), program)
    else:
        tmp_path = CASES.parents[1] / "stored" / "inference_model_1"
    found = results_of(tmp_path, ["probs", "states"], RECORDED["feeds"][0])
    assert list(differences(RECORDED["result"]["separate"]["runs"][0]["fetch"], found, "")) == []


def test_the_loop_of_a_dynamic_rnn_comes_back_as_one_native_scan():
    program, _, _ = load(BY_PADDLE)
    feed = {"words": lod(np.ones((3, 1), "int64"), [1, 2]), "notes": lod(noise(5, 2), [3, 2])}
    reports = fluid.Executor(PLACE).explain(program, feed)
    assert {name: report.backend for name, report in reports.items()} == {"dynamic_rnn_0": "native"}
    assert "while" not in str(program)


@pytest.mark.slow
def test_a_loaded_model_becomes_a_module_that_exports(tmp_path):
    x = sequence(width=2)
    last = layers.sequence_last_step(elman(layers.dropout(x, 0.5)))
    exe, test = start(), fluid.default_main_program().clone(for_test=True)
    fluid.io.save_inference_model(tmp_path, "x", last, exe, params_filename="weights")
    (wanted,) = exe.run(test, {"x": lod(noise(7, 2), [2, 1, 4])}, [last])
    with fluid.scope_guard(fluid.Scope()):
        module = fluid.to_module(*load(tmp_path, params_filename="weights"))
    xs = up.Ragged.from_lengths(torch.from_numpy(noise(7, 2)), [2, 1, 4])
    np.testing.assert_allclose(module(xs).detach(), wanted, atol=1e-6)
    exported = torch.export.export(module, (xs,))
    assert "unpadded.scan" in str(exported.graph)
    np.testing.assert_allclose(exported.module()(xs).detach(), wanted, atol=1e-6)


def test_constants_keep_every_bit(tmp_path):
    arrays = [np.array([0.1, 1e-300]), np.array([2**62 + 1, -3]), np.array([True, False])]
    targets = [*map(layers.assign, arrays), layers.fill_constant([1], "int64", 2**40 + 1)]
    fluid.io.save_inference_model(tmp_path, [], targets, start())
    program, _, fetches = load(tmp_path)
    found = fluid.Executor(PLACE).run(program, fetch_list=fetches)
    assert [a.tolist() for a in found] == [*(a.tolist() for a in arrays), [2**40 + 1]]


def test_a_save_that_lacks_a_feed_names_it_and_writes_nothing(tmp_path):
    total = dense("x") + dense("y")
    with pytest.raises(ValueError, match="needs y"):
        fluid.io.save_inference_model(tmp_path / "model", ["x"], [total], start())
    assert list(tmp_path.iterdir()) == []


def test_all_missing_operators_are_named_before_anything_is_loaded(folder):
    def change(desc):
        desc.ops[3].type = "nce"
        next(op for op in desc.ops if op.block).block.ops.append(OpDesc("py_func", {}, {}))
        desc.ops[4].attrs["pooltype"] = "MEDIAN"

    edit(folder, change)
    with pytest.raises(NotImplementedError, match="nce, py_func, sequence_pool with pooltype="):
        load(folder)
    assert fluid.global_scope().find_var("fc_0.w_0") is None


def test_a_model_of_paddle_2_is_said_to_be_out_of_scope(folder, monkeypatch):
    monkeypatch.setattr(program_desc, "_VERSION", 2_004_000)
    edit(folder, lambda desc: None)
    with pytest.raises(NotImplementedError, match="Paddle 2 are out of scope"):
        load(folder)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_parameters_name_does_not_lead_out_of_the_folder(folder, is_absolute):
    outside = shutil.copy(folder / "fc_0.w_0", folder.parent / "outside")
    name = str(outside) if is_absolute else "../outside"
    edit(folder, lambda desc: desc.vars.update({name: desc.vars["fc_0.w_0"]}))
    with pytest.raises(ValueError, match="outside"):
        load(folder)


def test_a_link_does_not_lead_out_of_the_folder(folder):
    outside = (folder / "fc_0.w_0").rename(folder.parent / "outside")
    try:
        (folder / "fc_0.w_0").symlink_to(outside)
    except OSError:
        pytest.skip("this user may not make links")
    with pytest.raises(ValueError, match="links out of"):
        load(folder)


def test_a_forgotten_params_filename_is_suggested():
    with pytest.raises(FileNotFoundError, match="params_filename"):
        load(BY_PADDLE.with_name("combined"))


@pytest.mark.parametrize("trials", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_damaged_program_loads_or_is_refused_by_name(folder, trials):
    whole, draws, refused = (folder / "__model__").read_bytes(), random.Random(0), 0
    for trial in range(trials):
        data, at = bytearray(whole), draws.randrange(len(whole))
        data[at : None if trial % 8 == 0 else at + 1] = [draws.randrange(256)]
        (folder / "__model__").write_bytes(data)
        try:
            load(folder)
        except (ValueError, NotImplementedError, FileNotFoundError) as error:
            assert str(folder) in str(error)
            refused += 1
    assert refused > trials // 4
