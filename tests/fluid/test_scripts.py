"""What scripts use around a program: loaders, executors, metrics and fetched numbers."""

import pickle

import numpy as np
import pytest

import unpadded.fluid as fluid
from tests.fluid.programs import PLACE, column, dense, lod, noise, run, sequence, start, stored
from unpadded.fluid import layers


def samples():
    return (([n] * n,) for n in (1, 2, 3))


def test_an_iterable_loader_feeds_a_compiled_program():
    x = sequence()
    sums = layers.sequence_pool(x, "sum")
    loader = fluid.io.DataLoader.from_generator([x], capacity=2)
    loader.set_sample_generator(samples, 2, drop_last=False, places=fluid.cpu_places(2))
    program = fluid.CompiledProgram(fluid.default_main_program()).with_data_parallel()
    found = [start().run(program, feed, [sums])[0].tolist() for feed in loader()]
    assert found == [[[1], [4]], [[9]]]


def test_a_started_loader_feeds_each_run_until_it_ends_and_can_begin_again():
    reader = layers.py_reader(2, [[-1, 1]], ["float32"], [1])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_paddle_reader(fluid.io.batch(samples, 2))
    exe, test = start(), fluid.default_main_program().clone(for_test=True)
    for program in (None, test):
        reader.start()
        assert [float(exe.run(program, fetch_list=[total])[0]) for _ in range(2)] == [5, 9]
        with pytest.raises(fluid.core.EOFException):
            exe.run(program, fetch_list=[total])
        reader.reset()


def test_the_feeds_of_several_places_are_one_batch():
    sums = layers.sequence_pool(sequence(), "sum")
    feeds = [{"x": lod(column(1, 2, 3), [2, 1])}, {"x": lod(column(4), [1])}]
    assert fluid.ParallelExecutor(False).run([sums.name], feeds)[0].tolist() == [[3], [3], [4]]


def test_readers_compose():
    pairs = fluid.io.compose(fluid.io.map_readers(abs, lambda: [-1, 2]), lambda: [(3, 4), (5, 6)])
    twice = fluid.io.cache(fluid.io.chain(pairs, pairs))
    assert list(twice()) == list(twice()) == [(1, 3, 4), (2, 5, 6)] * 2
    with pytest.raises(ValueError, match="different numbers"):
        list(fluid.io.compose(pairs, twice)())


def test_a_fetched_loss_is_a_number_and_otherwise_a_plain_array():
    (loss,) = start().run(feed={"x": column(2, 3)}, fetch_list=[layers.mean(dense("x"))])
    assert (f"{loss:.2f}", float(np.exp(loss * 0)), repr(loss)) == ("2.50", 1, repr(column(2.5)[0]))
    assert type(loss.mean()) is np.float32
    assert type(loss + np.zeros(2)) is type(pickle.loads(pickle.dumps(loss))) is np.ndarray


def test_a_test_program_does_not_advance_the_schedule():
    loss = layers.mean(layers.fc(dense("x"), 1))
    rate = layers.piecewise_decay([1], [0.5, 0.25])
    fluid.optimizer.SGD(rate).minimize(loss)
    exe, feed = start(), {"x": column(1)}
    exe.run(fluid.default_main_program().clone(for_test=True), feed, [loss])
    assert [float(exe.run(feed=feed, fetch_list=[rate])[0]) for _ in range(2)] == [0.5, 0.25]


def test_gradients_pass_through_a_while_loop():
    x = dense("x")
    x.stop_gradient = False
    begin = [layers.zeros([1], "int64"), layers.ones_like(x)]
    _, cube = layers.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y * x], begin)
    assert np.array(run(fluid.gradients(cube, x), x=column(2, 3))[0]).tolist() == [[12], [27]]


def test_a_layer_can_be_built_ahead_of_the_loop_that_it_is_in():
    program, going = fluid.default_main_program(), layers.ones([1], "bool")
    with layers.While(going).block():
        loop = program.current_block()
        program.current_block_idx = loop.parent_idx
        ahead = layers.fill_constant([1], "int64", 4)
        program.current_block_idx = loop.idx
        layers.increment(ahead)
        layers.logical_not(going, going)
    assert np.array(run([ahead])[0]).tolist() == [5]


def test_a_while_that_could_not_end_is_refused():
    going = layers.ones([1], "bool")
    with pytest.raises(ValueError, match="never overwrites"), layers.While(going).block():
        layers.zeros([1], "int64")


def test_a_recurrent_block_may_not_overwrite_an_outer_variable():
    count, rnn = layers.zeros([1], "float32"), layers.DynamicRNN()
    with pytest.raises(NotImplementedError, match="Carry the value in a memory"), rnn.block():
        rnn.output(rnn.step_input(sequence()) + layers.increment(count))


@pytest.mark.parametrize(
    "index", [1, -1, np.s_[:, 1:], np.s_[..., -1], np.s_[:, None, ::2], np.s_[0, ::-1], (1, 2, 3)]
)
def test_indexing_follows_numpy(index):
    x = fluid.data("x", [None, 3, 4])
    found = np.array(run([x[index]], x=noise(2, 3, 4))[0])
    np.testing.assert_array_equal(found, np.atleast_1d(noise(2, 3, 4)[index]), strict=True)


def test_auc_is_the_share_of_pairs_in_the_right_order():
    chances, labels = np.linspace(0.05, 0.95, 10), np.array([0, 1, 0, 0, 1, 1, 0, 1, 0, 1])
    metric = fluid.metrics.Auc("roc")
    for part in (slice(4), slice(4, None)):
        metric.update(np.stack([1 - chances, chances], 1)[part], labels[part, None])
    assert metric.eval() == np.mean(chances[labels == 1, None] > chances[labels == 0])


def test_evaluators_and_metrics_add_up_batches_alike():
    guess, truth = (sequence(name, dtype="int64") for name in ("guess", "truth"))
    chunks, distance = (
        fluid.evaluator.ChunkEvaluator(guess, truth, "IOB", 1),
        fluid.evaluator.EditDistance(guess, truth),
    )
    fetches = [*layers.chunk_eval(guess, truth, "IOB", 1)[3:], *layers.edit_distance(guess, truth)]
    exe, counted, summed = start(), fluid.metrics.ChunkEvaluator(), fluid.metrics.EditDistance()
    for tags in ([0, 1, 2, 0], [0, 0, 2, 0]):
        feed = {"guess": tags, "truth": [0, 1, 2, 0]}
        results = exe.run(
            feed={k: lod(np.array(v)[:, None], [4]) for k, v in feed.items()}, fetch_list=fetches
        )
        counted.update(*results[:3])
        summed.update(*results[3:])
    for found in (chunks.eval(exe), counted.eval()):
        np.testing.assert_allclose(np.ravel(found), [3 / 5, 3 / 4, 2 / 3], rtol=1e-6)
    assert np.ravel(distance.eval(exe)).tolist() == list(summed.eval()) == [1 / 8, 1 / 2]
    chunks.reset(exe)
    assert np.ravel(chunks.eval(exe)).tolist() == [0, 0, 0]


def test_program_state_can_be_changed_between_a_load_and_a_set(tmp_path):
    layers.fc(dense("x"), 2)
    start()
    fluid.save(fluid.default_main_program(), tmp_path / "model")
    state = fluid.load_program_state(tmp_path / "model")
    state["fc_0.b_0"] += 2
    fluid.set_program_state(fluid.default_main_program(), state)
    assert stored("fc_0.b_0").tolist() == [2, 2]


def test_the_profiler_prints_the_ops_that_ran(capsys):
    y = layers.tanh(dense("x"))
    with fluid.profiler.profiler("CPU", "total"):
        fluid.Executor(PLACE).run(feed={"x": column(1)}, fetch_list=[y])
    assert "aten::tanh" in capsys.readouterr().out


def test_random_layers_have_their_distributions():
    probs = layers.expand(layers.assign(np.array([[0.25, 0, 0.75]], "float32")), [4000, 1])
    normal = layers.gaussian_random_batch_size_like(probs, [-1, 2], mean=3, std=2, seed=1)
    fetches = [
        layers.sampling_id(probs, seed=1),
        normal,
        layers.uniform_random([4000], min=2, max=4, seed=1),
    ]
    ids, normal, uniform = map(np.array, run(fetches))
    np.testing.assert_allclose(np.bincount(ids) / 4000, [0.25, 0, 0.75], atol=0.03)
    np.testing.assert_allclose(
        [normal.mean(), normal.std(), uniform.min(), uniform.max()], [3, 2, 2, 4], atol=0.1
    )
