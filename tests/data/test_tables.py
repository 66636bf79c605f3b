"""What pandas, polars, Arrow and Hugging Face's datasets hand over, against the lists in them."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import unpadded as up
from unpadded import Ragged
from unpadded.data import TokenBatchSampler, collate

WORDS = [[1, 2], [], [3, 4, 5]]
DOCUMENTS = [[[1, 2], [3, 4]], [], [[], [5, 6, 7]]]
FRAMES = [[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]]
EVENTS = [[{"kind": 1, "tag": "a"}, {"kind": 2, "tag": "b"}], [], [{"kind": 3, "tag": "c"}]]
TABLE = pa.table(
    {
        "words": pa.array(WORDS, pa.list_(pa.int32())),
        "documents": DOCUMENTS,
        "events": EVENTS,
        "label": [1, 0, 1],
        "name": ["x", "y", "z"],
    }
)


def parquet(table):
    pq.write_table(table, file := io.BytesIO(), row_group_size=2)
    return io.BytesIO(file.getvalue())


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


READERS = {
    "pandas records": lambda file: pd.read_parquet(file).to_dict("records"),
    "pandas iloc": lambda file: [row for _, row in pd.read_parquet(file).iterrows()],
    "pandas frame": lambda file: pd.read_parquet(file).set_axis([7, 7, 0]),
    "pandas on Arrow": lambda file: pd.read_parquet(file, dtype_backend="pyarrow"),
    "NumPy records": lambda file: list(pd.read_parquet(file).to_records(index=False)),
    "polars cells": lambda file: rows_of(pl.read_parquet(file).to_dict()),
    "polars frame": pl.read_parquet,
    "Arrow table": pq.read_table,
    "Arrow structs": lambda file: list(pq.read_table(file).to_struct_array()),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_collate_reads_parquet_however_it_was_opened(read):
    batch = collate(read(parquet(TABLE)))
    assert (batch["words"].tolist(), batch["words"].dtype) == (WORDS, torch.int32)
    assert (batch["documents"].tolist(), batch["documents"].dtype) == (DOCUMENTS, torch.int64)
    assert batch["events"]["kind"].tolist() == [[1, 2], [], [3]]
    assert list(map(list, batch["events"]["tag"])) == [["a", "b"], [], ["c"]]
    assert batch["label"].tolist() == [1, 0, 1] and batch["name"] == ["x", "y", "z"]


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize(
    "cells",
    [[[1], None, [2]], [[[1]], [[2], None], []], [[Decimal(1)], [], []]],
    ids=["no list", "no inner list", "decimals"],
)
def test_collate_names_a_column_that_cannot_be_ragged(read, cells):
    samples = read(parquet(TABLE.append_column("bad", pa.array(cells))))
    with pytest.raises((TypeError, ValueError), match=r"field \['bad'\].*(missing|Cast|a number)"):
        collate(samples)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_timestamps_are_counts_of_the_columns_own_unit(read, zone):
    column = pa.array(WORDS, pa.list_(pa.timestamp("ms", zone)))
    times = collate(read(parquet(TABLE.append_column("times", column))))["times"]
    assert (times.tolist(), times.dtype) == (WORDS, torch.int64)


@pytest.mark.parametrize(
    "kind", [pa.timestamp("s"), pa.timestamp("ns", "UTC"), pa.duration("us"), pa.date32()]
)
def test_from_arrow_reads_times(kind):
    times = Ragged.from_arrow(pa.array(WORDS, pa.list_(kind))[1:])
    assert (times.tolist(), times.dtype) == (WORDS[1:], torch.int64)


def test_hashes_keep_every_bit():
    assert collate(pa.table({"id": np.uint64([2**64 - 1, 3])}))["id"].tolist() == [2**64 - 1, 3]


def test_one_time_in_each_sample_is_a_tensor():
    times = pd.Series(np.array([5, 7], "datetime64[s]"))
    for cells in (times, times.dt.tz_localize("UTC"), times.to_numpy(), pa.array(times)):
        assert collate(list(cells)).tolist() == [5, 7]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([np.array([1], "M8[s]"), np.array([1], "M8[ms]")], "Cast the times to one unit"),
        ([np.array([1], "m8[s]"), np.array([1])], "Cast the times to one unit"),
        ([np.array([1, "NaT"], "M8[s]")], r"samples\[0\]\[1\] is a missing time"),
        ([[datetime.datetime(2020, 1, 1)], []], "Cast the column to int64"),
        ([pd.Series([1, None], dtype="Int64")], r"samples\[0\]\[1\].*missing"),
        ([pl.Series([1]), pl.Series([1, None])], "missing"),
        ([pa.array([1, None])], r"samples\[0\]\[1\].*missing"),
        ([pd.Series(pd.period_range("2020", periods=2))], "Cast the column"),
        ([[None], []], r"samples\[0\]\[0\].*missing"),
        ([np.array([1, "a"], object)], r"samples\[0\]\[1\] is of type str"),
    ],
)
def test_what_would_be_misread_is_refused(samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate(samples)


COLUMNS = {
    "shuffled index": lambda cells: pd.Series(cells, index=range(len(cells), 0, -1)),
    "named index": lambda cells: pd.Series(cells, index=[*"zyx"][: len(cells)]),
    "nullable": lambda cells: pd.Series(cells, dtype="Int64"),
    "pandas on Arrow": lambda cells: pd.Series(cells, dtype="int64[pyarrow]"),
    "categorical": lambda cells: pd.Series(cells, dtype="category"),
    "objects": lambda cells: pd.Series(cells, dtype=object),
    "index": pd.Index,
    "polars": pl.Series,
    "Arrow": pa.array,
    "Arrow chunks": lambda cells: pa.chunked_array([cells[:1], cells[1:]], pa.int64()),
    "Arrow dictionary": lambda cells: pa.array(cells, pa.int64()).dictionary_encode(),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_columns_are_read_by_position(column):
    lengths, padded, lists = column([2, 1, 2]), torch.randn(2, 3, 4), [[1, 2], [3], [4, 5]]
    assert Ragged.from_lengths(torch.arange(1, 6), lengths).tolist() == lists
    assert Ragged.from_offsets(column([7, 8, 9]), column([0, 1, 3])).tolist() == [[7], [8, 9]]
    assert Ragged.from_list(list(map(column, lists))).tolist() == lists
    assert collate(list(map(column, lists))).tolist() == lists
    assert list(TokenBatchSampler(lengths, 3, shuffle=False)) == [[0, 1], [2]]
    packs = (up.pack_padded_sequence(padded, n, enforce_sorted=False) for n in (lengths, [2, 1, 2]))
    torch.testing.assert_close(*packs)


@pytest.mark.parametrize("column", [pd.Series, pd.array, pl.Series, pa.array])
def test_lengths_that_are_fractional_or_missing_are_refused(column):
    for lengths in (column([1.5, 1.5]), column([3, None])):
        with pytest.raises(TypeError, match=r"integer"):
            Ragged.from_lengths(torch.zeros(3), lengths)
        with pytest.raises((TypeError, ValueError), match=r"integer"):
            up.pack_padded_sequence(torch.zeros(3, 2), lengths)


@pytest.mark.parametrize("column", [pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("build", [Ragged.from_list, Ragged.from_arrow, collate])
def test_a_whole_column_of_lists(column, build):
    assert build(column(DOCUMENTS)).tolist() == DOCUMENTS


@pytest.mark.parametrize("build", [Ragged.from_list, Ragged.from_arrow, collate])
@pytest.mark.parametrize("column", [lambda array: array, pl.from_arrow])
def test_fixed_size_lists_are_features(build, column):
    frames = build(column(pa.array(FRAMES, pa.list_(pa.list_(pa.float32(), 2)))))
    assert (frames.tolist(), frames.shape) == (FRAMES, (3, None, 2))


@pytest.mark.parametrize("build", [Ragged.from_arrow, lambda column: collate(list(column))])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_tensor_extension_type(build, axes):
    stored = np.arange(4 * 24).reshape(4, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=[a - 1 for a in axes[1:]])
    tokens = kind.wrap_array(pa.array(stored.reshape(4, 24).tolist(), kind.storage_type))
    want = stored.transpose(axes)
    assert build(tokens[1:]).tolist() == want[1:].tolist()
    found = build(pa.ListArray.from_arrays([0, 1, 1, 4], tokens)[1:])
    assert (found.tolist(), found.shape) == ([[], want[1:].tolist()], (2, None, *want.shape[1:]))


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_inner_lists_that_were_stacked_in_some_samples(array):
    samples = [array([[1, 2], [3, 4]]), array([]), [array([]), array([5, 6, 7])]]
    assert collate(samples).tolist() == DOCUMENTS


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("empty", [[], np.array([], object), np.float32([]), pa.array([])])
def test_a_batch_of_empty_lists_works_as_ids(empty):
    ids, table = collate([empty, empty]), torch.ones(5, 2, requires_grad=True)
    assert ids.dtype == torch.get_default_dtype()
    logits = F.embedding(ids, table)
    assert logits.shape == (2, None, 2) and F.one_hot(ids, 3).shape == (2, None, 3)
    assert table[ids].shape == (2, None, 2)
    F.cross_entropy(logits, ids, reduction="sum").backward()
    assert not table.grad.any()


def test_ids_that_are_floats_are_still_refused():
    with pytest.raises(RuntimeError, match="indices"):
        F.embedding(collate([[1.5], []]), torch.ones(5, 2))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_as_sequences(frame):
    tables = [frame({"a": [1, 2], "b": [0.5, 1.5]}), frame({"a": [3], "b": [2.5]})]
    assert Ragged.from_list(tables).tolist() == [[[1, 0.5], [2, 1.5]], [[3, 2.5]]]
    assert collate(tables)["a"].tolist() == [[1, 2], [3]]
    with pytest.raises(TypeError, match="column 'b' does not hold plain numbers"):
        Ragged.from_groups(frame({"a": [1], "b": ["x"]}), [0])
    with pytest.raises(ValueError, match="column 'a' would be rounded"):
        Ragged.from_groups(frame({"a": [2**53 + 1], "b": [0.5]}), [0])


def grouped(values, ids):
    groups = {}
    for value, key in zip(values, ids, strict=True):
        groups.setdefault(key, []).append(value)
    return list(groups.values())


IDS = np.random.RandomState(0).randint(9, size=40).tolist()
NAMES = [f"user {key}" for key in IDS]


@pytest.mark.parametrize(
    "ids",
    [
        IDS,
        torch.tensor(IDS),
        list(torch.tensor(IDS)),
        np.array(NAMES),
        np.array(IDS, "M8[s]"),
        pd.Series(NAMES, index=range(40, 0, -1)),
        pd.Series(NAMES, dtype="category"),
        pd.DataFrame({"a": np.array(IDS) // 3, "b": np.array(IDS) % 3}),
        pd.MultiIndex.from_arrays([IDS, NAMES]),
        pl.Series(NAMES, dtype=pl.Categorical),
        pa.array(NAMES),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_from_groups_is_a_loop_over_the_rows(ids):
    values = torch.randn(40, 2)
    assert Ragged.from_groups(values, ids).tolist() == grouped(values.tolist(), IDS)


@pytest.mark.parametrize("values", [Ragged.from_list(WORDS), WORDS, pl.Series(WORDS)])
def test_from_groups_adds_a_level_to_lists(values):
    assert Ragged.from_groups(values, [1, "1", 1]).tolist() == grouped(WORDS, [1, "1", 1])


def test_from_groups_keeps_gradients_and_takes_no_rows():
    values = torch.zeros(3, requires_grad=True)
    Ragged.from_groups(values, [*"aba"])[0].sum().backward()
    assert values.grad.tolist() == [1, 0, 1]
    assert Ragged.from_groups(torch.zeros(0, 2), []).shape == (0, None, 2)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", None], r"ids\[1\] is missing"),
        (np.array([1, np.nan]), r"ids\[1\] is missing"),
        (pd.Series(["a", None]), r"ids\[1\] is missing"),
        (pl.DataFrame({"a": [1, 1], "b": [None, 2]}), r"ids\['b'\]\[0\] is missing"),
        ([1], "2 rows, but there are 1 ids"),
        (np.ones((2, 1)), "one axis"),
        ("ab", "not str"),
        ([[1], [2]], "numbers, strings or tuples"),
    ],
)
def test_bad_ids_are_named(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Ragged.from_groups(torch.zeros(2), ids)


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, "numpy", "torch", "pandas"])
def test_hugging_face_datasets(form):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset(TABLE.append_column("length", pa.array(map(len, WORDS))))
    sampler = TokenBatchSampler(dataset["length"], 9, shuffle=False)
    (batch,) = DataLoader(dataset.with_format(form), batch_sampler=sampler, collate_fn=collate)
    assert batch["words"].tolist() == Ragged.from_list(dataset["words"]).tolist() == WORDS
    assert batch["documents"].tolist() == DOCUMENTS
    assert batch["events"]["kind"].tolist() == [[1, 2], [], [3]]
    assert batch["label"].tolist() == [1, 0, 1] and batch["name"] == ["x", "y", "z"]


@pytest.mark.slow
def test_hugging_face_array_columns():
    datasets, frames = pytest.importorskip("datasets"), [FRAMES[0], FRAMES[2]]
    features = datasets.Features({"x": datasets.Array2D((None, 2), "float32")})
    dataset = datasets.Dataset.from_dict({"x": frames}, features)
    batches = [
        Ragged.from_arrow(dataset.data["x"]),
        collate(list(dataset.data["x"])),
        collate(list(dataset.with_format("numpy")))["x"],
        *(collate(dataset.with_format(form)[:])["x"] for form in ("arrow", "pandas")),
    ]
    assert [(batch.tolist(), batch.shape) for batch in batches] == [(frames, (2, None, 2))] * 5
