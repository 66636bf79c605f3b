import io
import sys
import threading

import pytest
import torch

import unpadded as up
from unpadded.steps import compiling, progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.has_text.set()
        return super().write(text)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(progress, "_TICK", 0.001)
    monkeypatch.setattr(compiling, "_progress", progress.ProgressLine())
    return now


def stage(clock, seconds, patience=0.05):
    with compiling.compiling():
        clock[0] += seconds
        return sys.stderr.has_text.wait(patience)


def test_a_slow_compile_shows_a_line_and_wipes_it(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with compiling.compiling():
        clock[0] += 3
        up.scan(lambda x, h: (h, h - x), torch.ones(2, 3, 5), torch.ones(2, 5), backend="torch")
        assert terminal.has_text.wait(30)
    *lines, blank, last = terminal.getvalue().split("\r")
    assert set(lines) == {"", "unpadded: compiling a step, 3 s"}
    assert (blank, last) == (" " * len(lines[-1]), "")


def test_the_stages_of_one_call_add_up(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert not stage(clock, 1.5)
    assert stage(clock, 1.5, patience=30)


@pytest.mark.parametrize(("seconds", "pause"), [(1.5, 2), (0.05, 0.5)])
def test_separate_compiles_and_rehearsals_do_not(clock, monkeypatch, seconds, pause):
    monkeypatch.setattr(sys, "stderr", Terminal())
    for _ in range(6):
        assert not stage(clock, seconds)
        clock[0] += pause


def test_a_log_file_gets_nothing(clock, monkeypatch):
    monkeypatch.setattr(Terminal, "isatty", lambda self: False)
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert not stage(clock, 3)
