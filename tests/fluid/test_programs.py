"""Building and running programs: shapes, errors, feeds, scopes, training and `to_module`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import unpadded.fluid as fluid
from tests.fluid.programs import (
    PLACE,
    column,
    dense,
    elman,
    lod,
    noise,
    numbers,
    run,
    sequence,
    start,
    stored,
)
from unpadded import Ragged
from unpadded.fluid import initializer, layers
from unpadded.fluid.core import EnforceNotMet


def test_shapes_and_levels_are_known_when_a_layer_is_built():
    x, wide = sequence(width=4, lod_level=2), fluid.data("wide", [None, None], "float32")
    built = [
        (layers.fc(x, 5), (-1, 5), 2),
        (layers.sequence_pool(x, "max"), (-1, 4), 1),
        (layers.reduce_sum(x), (1,), 0),
        (layers.reshape(x, [-1, 12]), (-1, 12), 0),
        (x + layers.ones([3, 4], "float32"), (3, 4), 2),
        (layers.matmul(wide, layers.ones([9, 2], "float32")), (-1, 2), 0),
    ]
    assert [(v.shape, v.lod_level) for v, *_ in built] == [row[1:] for row in built]


def test_a_shape_error_names_the_layer_and_its_line_at_build_time_and_at_run_time():
    x, y = dense("x", 2), dense("y", 2)
    with pytest.raises(
        EnforceNotMet, match=r"elementwise_add, built at test_programs.py:\d+\s+x \+"
    ):
        x + dense("z", 3)
    joined = layers.concat([x, y], axis=1)
    with pytest.raises(
        EnforceNotMet, match=r"(?s)concat, built at .*joined =.*y is float32\[3, 2\]"
    ):
        run([joined], x=noise(2, 2), y=noise(3, 2))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: layers.conv3d, AttributeError, "layers.conv3d is not supported"),
        (lambda: fluid.dygraph, AttributeError, "Dygraph and Paddle 2 are out of scope"),
        (lambda: fluid.optimizer.Adam(lazy_mode=True), NotImplementedError, "lazy_mode"),
        (lambda: layers.sequence_conv(sequence(), 2, 3, 2), NotImplementedError, "filter_stride"),
        (lambda: layers.fc(dense("x"), 2, act="cube"), ValueError, "act must be"),
        (lambda: layers.fc(noise(2, 2), 2), TypeError, "must be a Variable"),
        (lambda: layers.sequence_pool(dense("x"), "sum"), EnforceNotMet, "has no LoD"),
        (lambda: [layers.fc(dense("x"), n, param_attr="w") for n in (2, 3)], EnforceNotMet, "w is"),
        (lambda: run([dense("x") + 1]), ValueError, "needs x, which is neither fed"),
        (lambda: run([dense("x")], x=np.zeros((2, 1))), ValueError, "is fed float64"),
        (lambda: lod(noise(3, 1), [2, 2]), ValueError, "do not fit"),
        (lambda: fluid.CUDAPlace(99), ValueError, "does not exist"),
        (
            lambda: fluid.Executor().run(fetch_list=[layers.create_parameter([1], "float32")]),
            RuntimeError,
            "startup program",
        ),
        (
            lambda: start().run(feed={"x": lod(noise(2, 1), [2])}, fetch_list=[sequence()]),
            RuntimeError,
            "return_numpy=False",
        ),
    ],
)
def test_a_mistake_is_explained(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_feeder_builds_every_level():
    feeder = fluid.DataFeeder([sequence("ids", 1, 2, "int64"), dense("y", 2)], PLACE)
    feed = feeder.feed([([[1, 2], []], [0.5, 1]), ([[3]], [2, 3])])
    assert feed["ids"].recursive_sequence_lengths() == [[2, 1], [2, 0, 1]]
    assert np.array(feed["ids"]).tolist() == [[1], [2], [3]]
    assert np.array(feed["y"]).tolist() == [[0.5, 1], [2, 3]]
    with pytest.raises(ValueError, match="has 1 fields"):
        feeder.feed([([[1]],)])


def test_a_lod_tensor_is_filled_in_either_order():
    tensor = fluid.LoDTensor()
    tensor.set_lod([[0, 1, 3]])
    tensor.set(column(1, 2), PLACE)
    assert not tensor.has_valid_recursive_sequence_lengths()
    tensor.set(column(1, 2, 3), PLACE)
    assert tensor.value.tolist() == [[[1]], [[2], [3]]]


def line(optimizer=None, **attr):
    """A loss whose gradient for `w`, which starts at 1, is the sum of the feed."""
    attr = fluid.ParamAttr("w", initializer.Constant(1), **attr)
    loss = layers.reduce_sum(layers.fc(dense("x"), 1, param_attr=attr, bias_attr=False))
    if optimizer:
        optimizer.minimize(loss)
    return loss


def test_a_fetched_parameter_is_not_changed_by_later_steps():
    line(fluid.optimizer.SGD(0.5))
    exe = start()
    history = [exe.run(feed={"x": column(1)}, fetch_list=["w", "w@GRAD"]) for _ in range(2)]
    assert np.array(history).ravel().tolist() == [0.5, 1, 0, 1]


def test_a_test_clone_does_not_train_even_if_made_after_minimize():
    loss = line(fluid.optimizer.Adam(0.5))
    clone = fluid.default_main_program().clone(for_test=True)
    assert start().run(clone, {"x": column(3)}, [loss])[0] == 3
    assert stored("w") == 1
    assert [v.name for v in clone.list_vars() if v.persistable] == ["w"]


def test_the_learning_rate_can_be_fed_and_clipping_set_on_a_parameter():
    loss = line()
    fluid.clip.set_gradient_clip(fluid.clip.GradientClipByValue(2.0))
    fluid.optimizer.SGD(fluid.data("rate", [1], "float32")).minimize(loss)
    run([], x=column(9), rate=np.float32(0.25))
    assert stored("w") == 0.5


def test_gradients_can_be_seeded_and_differentiated_again():
    x, y = dense("x"), dense("y")
    x.stop_gradient = False
    slope, absent = fluid.gradients(x**3 + y, [x, y], target_gradients=y)
    found = run([slope, *fluid.gradients(slope, x)], x=column(2), y=column(10))
    assert absent is None and [*map(numbers, found)] == [[120], [120]]


@pytest.mark.parametrize(
    ("given", "mean", "deviation"),
    [
        (None, 0, (2 / 500) ** 0.5),
        (initializer.Xavier(uniform=False), 0, (2 / 500) ** 0.5),
        (initializer.MSRA(), 0, 0.1),
        (initializer.Uniform(1, 3), 2, 3**-0.5),
        (initializer.Normal(1, 2, seed=4), 1, 2),
        (initializer.TruncatedNormal(0, 1), 0, 0.88),
        (initializer.NumpyArrayInitializer(np.full((200, 300), 7)), 7, 0),
    ],
)
def test_an_initializer_has_its_distribution(given, mean, deviation):
    layers.fc(dense("x", 200), 300, param_attr=given)
    start()
    assert stored("fc_0.w_0").mean() == pytest.approx(mean, abs=0.02)
    assert stored("fc_0.w_0").std() == pytest.approx(deviation, rel=0.02)
    assert not stored("fc_0.b_0").any()


def test_a_random_seed_repeats_a_script_but_not_a_dropout_mask():
    noisy = layers.dropout(layers.fc(dense("x"), 64), 0.5)
    fluid.default_main_program().random_seed = fluid.default_startup_program().random_seed = 3

    def script():
        exe = start()
        return [exe.run(feed={"x": column(1)}, fetch_list=[noisy])[0].tolist() for _ in range(2)]

    first = script()
    assert first == script() and first[0] != first[1]


def test_an_executor_keeps_everything_on_its_places_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert fluid.CUDAPlace(0).device == torch.device("cuda", 0)
    monkeypatch.setattr(fluid.CUDAPlace, "device", torch.device("meta"))
    result = layers.fc(sequence(), 2) + layers.ones([2], "float32")
    fluid.optimizer.Adam().minimize(layers.mean(result))
    exe = fluid.Executor(fluid.CUDAPlace(0))
    exe.run(fluid.default_startup_program())
    (found,) = exe.run(feed={"x": lod(noise(3, 1), [3])}, fetch_list=[result], return_numpy=False)
    assert found.value.is_meta and fluid.global_scope().tensor("fc_0.w_0").value.is_meta


def test_a_module_computes_and_trains_as_its_program_does():
    ids = sequence("ids", dtype="int64")
    states = elman(layers.embedding(ids, [5, 2]))
    noisy, loss = layers.dropout(states, 0.5), layers.mean(layers.square(states))
    pairs = fluid.backward.append_backward(loss)
    tensor = fluid.create_lod_tensor([[4, 0], [], [2]], [[2, 0, 1]], PLACE)
    expected, *slopes = run([states, *(slope for _, slope in pairs)], ids=tensor)

    module = fluid.to_module(fluid.default_main_program(), [ids], [noisy, loss]).eval()
    found, cost = module(Ragged.from_list([[4, 0], [], [2]]))
    assert found.lengths.tolist() == [2, 0, 1]
    np.testing.assert_allclose(found.flat_values.detach() * 2, expected, atol=1e-6)
    cost.backward()
    for (parameter, _), slope in zip(pairs, slopes, strict=True):
        ours = module.get_parameter(parameter.name.replace(".", "_"))
        np.testing.assert_allclose(ours.grad, slope, atol=1e-6)

    torch.optim.SGD(module.parameters(), 1.0).step()
    assert not np.allclose(module.fc_0_b_0.detach(), stored("fc_0.b_0"))
    assert (module.train()(ids=tensor.value)[0] == 0).any()
    with pytest.raises(TypeError, match="takes a Ragged"):
        module(torch.tensor([[1]]))


def test_the_docs_list_every_name():
    page = (Path(__file__).parents[2] / "docs" / "fluid.md").read_text(encoding="utf-8")
    assert {*fluid.__all__, *layers.__all__, *fluid.io.__all__} <= set(re.findall(r"\w+", page))
