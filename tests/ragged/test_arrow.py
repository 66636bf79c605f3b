import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from unpadded.ragged.arrow import from_arrow, to_arrow

DOCUMENTS = [[[1, 2], [3]], [], [[], [4, 5, 6]], [[7]]]


def read(column):
    tokens, levels = from_arrow(column)
    return tokens.tolist(), [offsets.tolist() for offsets in levels]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_nested_lists_are_levels_even_when_sliced(kind):
    column = pa.array(DOCUMENTS, kind(kind(pa.int64())))
    assert read(column) == ([1, 2, 3, 4, 5, 6, 7], [[0, 2, 2, 4, 5], [0, 2, 3, 3, 6, 7]])
    assert read(column[1:3]) == ([4, 5, 6], [[0, 0, 2], [0, 0, 3]])


def test_chunks_are_joined():
    column = pa.array(DOCUMENTS)
    assert read(pa.chunked_array([column[:1], column[:0], column[1:]])) == read(column)


def test_a_column_without_chunks_keeps_its_type():
    tokens, levels = from_arrow(pa.chunked_array([], pa.list_(pa.list_(pa.int16(), 3))))
    assert (tokens.shape, tokens.dtype, levels[0].tolist()) == ((0, 3), torch.int16, [0])


def test_lists_that_are_all_empty_have_no_tokens():
    assert read(pa.array([[], []])) == ([], [[0, 0, 0]])


def test_only_the_innermost_fixed_size_lists_are_features():
    pairs = pa.list_(pa.int64(), 2)
    column = pa.array([[[1, 2]], [[3, 4], [5, 6]]], pa.list_(pairs))
    assert read(column[1:]) == ([[3, 4], [5, 6]], [[0, 2]])
    assert read(pa.array([[1, 2], [3, 4]], pairs)[1:]) == ([3, 4], [[0, 2]])
    column = pa.array([[[1], [2, 3]]], pa.list_(pa.list_(pa.int64()), 2))
    assert read(column) == ([1, 2, 3], [[0, 2], [0, 1, 3]])


@pytest.mark.parametrize("features", [(), (2,), (2, 3), (0,)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.half, torch.float])
def test_round_trip(dtype, features):
    tokens = torch.randint(0, 2, (4, *features)).to(dtype)
    column = to_arrow(tokens, [np.array([0, 3, 3]), np.array([0, 1, 1, 4])])
    column.validate(full=True)
    assert column.to_pylist() == [[tokens[:1].tolist(), [], tokens[1:].tolist()], []]
    found, levels = from_arrow(column)
    assert found.dtype == dtype
    assert torch.equal(found, tokens)
    assert [offsets.tolist() for offsets in levels] == [[0, 3, 3], [0, 1, 1, 4]]


@pytest.mark.filterwarnings("error")
def test_neither_direction_copies():
    tokens = torch.randn(5, 2, requires_grad=True)
    column = pa.chunked_array([to_arrow(tokens, [np.array([0, 2, 5])])])
    assert from_arrow(column[1:])[0].data_ptr() == tokens[2:].data_ptr()


@pytest.mark.filterwarnings("error")
def test_a_memory_mapped_file_is_readable(tmp_path):
    table, path = pa.table({"words": DOCUMENTS}), str(tmp_path / "words.arrow")
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    assert read(pa.ipc.open_file(pa.memory_map(path)).read_all()["words"]) == read(table["words"])


def test_strided_tokens_are_written_in_order():
    column = to_arrow(torch.arange(4).view(2, 2).T, [np.array([0, 2])])
    assert column.to_pylist() == [[[0, 2], [1, 3]]]


@pytest.mark.parametrize(
    ("rows", "path"),
    [([[[1]], None], "[5]"), ([[], [[1], None]], "[5][1]"), ([[[], [1, 2, None]]], "[4][1][2]")],
)
def test_a_null_is_named_by_its_path(rows, path):
    with pytest.raises(ValueError, match="is null") as caught:
        from_arrow(pa.chunked_array([DOCUMENTS, rows]))
    assert str(caught.value).startswith(f"column{path} is null")


def test_nulls_outside_a_slice_do_not_matter():
    assert read(pa.array([[None], [1], None])[1:2]) == ([1], [[0, 1]])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([1, 2]), "has type int64"),
        (pa.array([["a"]]), "lists of numbers"),
        (pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), "has type map"),
        (pa.table({"a": [[1]]}), "Pick one column"),
        ([[1]], "not list"),
    ],
)
def test_other_columns_are_refused(column, message):
    with pytest.raises(TypeError, match=message):
        from_arrow(column)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_a_dtype_that_arrow_lacks_is_refused(dtype):
    with pytest.raises(TypeError, match=f"Arrow has no type for {dtype}"):
        to_arrow(torch.zeros(1, dtype=dtype), [np.array([0, 1])])


def test_missing_pyarrow_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        from_arrow(None)
