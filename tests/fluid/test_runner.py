"""`python -m unpadded.fluid`, and the name `paddle`."""

import subprocess
import sys

import pytest

import unpadded.fluid as fluid

SCRIPT = """
import sys
import numpy as np
import paddle
import paddle.fluid as fluid
from paddle.fluid.layers.control_flow import DynamicRNN
from helper import samples

x = fluid.layers.data("x", [1], lod_level=1)
total = fluid.layers.reduce_sum(x)
feeder = fluid.DataFeeder([x], fluid.CPUPlace())
for batch in paddle.batch(paddle.reader.firstn(samples, 3), 2)():
    (found,) = fluid.Executor(fluid.CPUPlace()).run(feed=feeder.feed(batch), fetch_list=[total])
    print("%.1f" % np.array(found))
print(__name__, sys.argv[1:], np.int("3"))
sys.exit(7)
"""


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("samples = lambda: (([n, n],) for n in range(1, 9))")
    command = [sys.executable, "-m", "unpadded.fluid", tmp_path / "train.py", "--help", "-x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["6.0", "6.0", "__main__ ['--help', '-x'] 3"], done.stderr
    assert done.returncode == 7


@pytest.fixture
def installed(monkeypatch):
    assert "paddle" not in sys.modules  # importing the library has not taken the name
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    fluid.install_as_paddle()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "paddle"]:
        del sys.modules[name]


def test_the_alias_gives_the_same_modules_and_not_copies(installed):
    import paddle.dataset.imdb
    import paddle.fluid.framework
    from paddle.fluid.contrib.layers import basic_lstm
    from paddle.reader import shuffle

    assert paddle.fluid is fluid and paddle.fluid.framework.Program is fluid.Program
    assert shuffle is fluid.io.shuffle and basic_lstm is fluid.contrib.layers.basic_lstm
    assert fluid.__spec__.name == "unpadded.fluid"


@pytest.mark.parametrize(
    "code", ["import paddle.nn", "import paddle.fluid.dygraph", "import paddle; paddle.to_tensor"]
)
def test_dygraph_and_paddle_2_are_said_to_be_out_of_scope(installed, code):
    with pytest.raises((ImportError, AttributeError), match="Paddle 2 are out of scope"):
        exec(code)


def test_a_paddle_that_is_imported_already_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", pytest)
    with pytest.raises(RuntimeError, match="imported already"):
        fluid.install_as_paddle()
