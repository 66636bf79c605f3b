"""A step's file, damaged and edited."""

import json
import struct
import subprocess
import sys

import pytest
import torch

import unpadded as up
from backends.harness import needs_posix
from serving import fuzz
from unpadded.export import step_file


@pytest.fixture
def path(tmp_path):
    weight, x = torch.randn(4, 4), torch.ones(1, 4)
    up.compile(lambda x, h: (h, (x @ weight).tanh()), x, x).freeze().save(tmp_path / "cell.step")
    return tmp_path / "cell.step"


def assert_refused(path, content, reason=""):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"cell\.step cannot be loaded: .*{reason}"):
        up.load(path)


def test_any_cut_or_changed_byte_is_noticed(path):
    content = path.read_bytes()
    for at, byte in enumerate(content):
        assert_refused(path, content[:at])
        assert_refused(path, content[:at] + bytes([byte ^ 1]) + content[at + 1 :])
    assert_refused(path, content + b"\n", "bytes, but should have")


def test_other_files_and_newer_formats_are_named(path):
    content = path.read_bytes()
    assert_refused(path, content[:8] + struct.pack("<I", 2) + content[12:], "format 2.*Upgrade")
    assert_refused(path, content.replace(b"\r\n", b"\n"), "not a file that FrozenStep.save wrote")
    assert_refused(path, step_file.assemble(b"[" * 10**6, b""), "malformed")


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([["view", [0], [5], [1], 0]], ""),
        ([["view", [0], [4], [-1], 0]], ""),
        ([["map", [0, 2], "add"]], ""),
        ([["map", [0], "__import__"]], "not defined"),
        ([["cast", [0], "float16"]], "unknown dtype"),
        ([["map", [10**6], "neg"]], "in place of a number"),
        ([["view", [0], [2**30], [0], 0]], "one row of it has over"),
        ([["view", [2], [2**26], [0], 0], ["contract", [0, -1], "float32", 1, 1, 4, 2**24]], ""),
        ([["map", [0], "neg"]] * 30_001, "the limit is"),
    ],
)
def test_an_edited_program_is_verified_before_it_is_compiled(nodes, reason, path):
    document, weights = fuzz.taken_apart(path.read_bytes())
    last = 2 + len(document["nodes"]) + len(nodes) - 1
    document["nodes"] += [[op, [last if a < 0 else a for a in args], *r] for op, args, *r in nodes]
    assert_refused(path, step_file.assemble(json.dumps(document).encode(), weights), reason)


@needs_posix
def test_no_edit_crashes():
    outcomes = json.loads(subprocess.check_output([sys.executable, fuzz.__file__, "0", "200"]))
    assert outcomes["refused"] > 100 and outcomes["ran"] > 5


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    step, before = up.load(path), path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*cell\.step"):
        step.save(path)
    assert [*path.parent.iterdir()] == [path] and path.read_bytes() == before
