"""The benchmarks' report, and that what they race computes the same thing. Nothing is timed."""

import shutil
from importlib.metadata import version
from statistics import mean
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from benchmarks import runtimes
from benchmarks.__main__ import SECTIONS, main
from benchmarks.cells import CELLS
from benchmarks.passes import python_loop
from benchmarks.report.page import DOCS, publish
from benchmarks.report.regions import marked, read_region, with_region
from benchmarks.report.table import Row, Table, duration, speed_up_row
from benchmarks.timing import QUICK
from benchmarks.workloads import WORKLOADS, equal_lengths
from reference import map_leaves, one_at_a_time
from unpadded import Ragged

PAGE = f"""Prose.
{marked("losses")}
## An LSTM cell
{marked("lstm")}
More prose.
## Other cells, too
{marked("zoo")}
"""


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "performance.md").write_text(PAGE, encoding="utf-8")
    return tmp_path


def page(docs):
    return (docs / "performance.md").read_text(encoding="utf-8")


def table_of(**speed_ups):
    rows = [speed_up_row(case, [0.002], ratio, 2) for case, ratio in speed_ups.items()]
    return Table(["Case", "Time", "Speed-up"], rows, list(speed_ups.items()))


def test_a_table_gives_each_rows_target_and_verdict():
    assert table_of(fast=12.34, slow=1.5).markdown().splitlines() == [
        "| Case |    Time | Speed-up | Target | Met    |",
        "| ---- | ------: | -------: | ------ | ------ |",
        "| fast | 2.00 ms |    12.3x | ≥ 2x   | yes    |",
        "| slow | 2.00 ms |    1.50x | ≥ 2x   | **no** |",
    ]


def test_durations_have_three_digits():
    assert [duration(s) for s in (4.56e-5, 0.1234, 2.5)] == ["45.6 µs", "123 ms", "2.50 s"]


def test_a_section_rewrites_only_its_own_region(docs):
    publish("lstm", table_of(words=3), "first machine", docs)
    before = page(docs)
    publish("zoo", table_of(gru=9), "second machine", docs)
    assert "second machine" in read_region(page(docs), "zoo")
    assert with_region(page(docs), "zoo", "") == before and "Target" not in before


def test_losses_are_listed_until_their_own_section_wins(docs):
    allowed = Row("wide", ["1 ms", "0.95x"], "≥ 0.9x", is_met=True, is_behind=True)
    publish("zoo", Table(["Case", "Time", "Speed-up"], [allowed]), "", docs)
    publish("lstm", table_of(words=3, single=0.5), "", docs)
    losses = [
        "- [An LSTM cell](#an-lstm-cell): single. Speed-up: 0.50x.",
        "- [Other cells, too](#other-cells-too): wide. Speed-up: 0.95x.",
    ]
    assert read_region(page(docs), "losses").splitlines() == losses
    publish("lstm", table_of(single=2), "", docs)
    assert read_region(page(docs), "losses").splitlines() == losses[1:]


def test_two_regions_under_one_heading_are_refused(docs):
    (docs / "performance.md").write_text(shared := PAGE + marked("tiny"), encoding="utf-8")
    with pytest.raises(ValueError, match="tiny needs a heading"):
        publish("zoo", table_of(gru=0.5), "", docs)
    assert page(docs) == shared


def test_the_chart_is_to_scale_and_keeps_the_other_panel(docs):
    publish("lstm", table_of(stale=5), "", docs)
    publish("zoo", table_of(**{"a<b": 9}), "", docs)
    publish("lstm", table_of(words=4, single=1), "", docs)
    chart = ElementTree.parse(docs / "performance.svg")
    labels = {text.text for text in chart.iterfind("{*}text")}
    words, single, _ = (float(bar.get("width")) for bar in chart.iterfind("{*}rect"))
    assert labels >= {"a<b", "9.0x", "words", "4.0x"} and "stale" not in labels
    assert words == pytest.approx(4 * single, rel=0.01)


def test_a_page_without_the_region_is_left_alone(docs):
    with pytest.raises(ValueError, match="<!-- begin tiny -->"):
        publish("tiny", table_of(words=3), "", docs)
    assert page(docs) == PAGE


def test_the_real_page_has_a_region_for_every_section():
    assert all(read_region(page(DOCS), section) for section in SECTIONS)


def test_a_quick_run_prints_and_a_full_one_writes(tmp_path, capsys):
    shutil.copy(DOCS / "performance.md", tmp_path)
    assert main(["tiny", "--quick"], tmp_path) == 0
    assert "4 x 5 steps, width 16, inference" in capsys.readouterr().out
    assert page(tmp_path) == page(DOCS)
    assert main(["machine", "--seed", "12345"], tmp_path) == 0
    assert "seed 12345" in read_region(page(tmp_path), "machine")


def test_a_broken_section_fails_the_run_but_not_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(SECTIONS, "zoo", ("no_such_module", "measure"))
    assert main(["zoo", "machine", "--quick"], tmp_path) == 1
    assert version("torch") in capsys.readouterr().out


def test_a_missing_peer_is_not_measured(monkeypatch):
    monkeypatch.setattr(runtimes, "find_spec", lambda package: None)
    monkeypatch.setattr(runtimes, "BATCHED", {"tiny": equal_lengths(5, 4, 16)})
    table = runtimes.measure(QUICK)
    assert [(row.figures[1], row.is_met) for row in table.rows] == [("not measured", None)] * 3


@pytest.mark.parametrize(
    ("name", "true_mean"), [("words", 16.3), ("chars", 79.4), ("spelling", 4.44), ("series", 325)]
)
def test_drawn_lengths_have_the_mean_of_the_real_data(name, true_mean):
    lengths = WORKLOADS[name]._replace(batch=20_000).draw(seed=0)
    assert mean(lengths) == pytest.approx(true_mean, rel=0.05)


@pytest.mark.parametrize("name", CELLS)
def test_the_python_loop_computes_the_cell(name):
    cell, lengths = CELLS[name](3, 8), [2, 4, 1]
    xs = cell.make_inputs(sum(lengths), torch.float32, torch.default_generator)
    ragged = map_leaves(lambda x: Ragged.from_lengths(x, lengths), xs)
    ys, _ = one_at_a_time(cell, ragged, cell.init_state(len(lengths), torch.float32))
    packed = pack_sequence(ys.unbind(), enforce_sorted=False)
    torch.testing.assert_close(python_loop(cell, xs, lengths)(), packed.data)
