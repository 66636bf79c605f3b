"""Which backend a recurrent block runs on, and blocks that no recorded program has."""

import numpy as np
import pytest

import unpadded as up
import unpadded.fluid as fluid
from tests.fluid.programs import column, dense, elman, lod, noise, numbers, run, sequence, start
from unpadded.fluid import layers

X = lod(noise(6, 4), [2, 1, 3])


def backends(**feed):
    return {name: report.backend for name, report in start().explain(feed=feed).items()}


def test_row_wise_blocks_and_fused_layers_are_native():
    x = sequence(width=4)
    states = layers.concat([elman(x), layers.dynamic_lstm(x, 4)[0]], 1)
    fluid.optimizer.SGD(0.1).minimize(layers.mean(states))
    assert backends(x=X) == {"dynamic_rnn_0": "native", "lstm_0": "native"}


def attend(x, source, backend, pool):
    keys = layers.fc(source, 3, param_attr="key", bias_attr=False)
    rnn = layers.DynamicRNN(f"{backend}_decoder", backend=backend)
    with rnn.block():
        token, state = rnn.step_input(x), rnn.memory(shape=[3], value=0.1)
        values, keys = rnn.static_input(source), rnn.static_input(keys)
        pairs = layers.concat([keys, layers.sequence_expand(state, keys)], axis=1)
        scores = layers.fc(pairs, 1, act="tanh", param_attr="score", bias_attr=False)
        weights = layers.reshape(layers.sequence_softmax(scores), [-1])
        context = layers.sequence_pool(layers.elementwise_mul(values, weights, axis=0), pool)
        gates = layers.fc([token, context], 9, param_attr=["wx", "wc"], bias_attr=False)
        fresh = layers.gru_unit(gates, state, 9, "gru.w", "gru.b")[0]
        rnn.update_memory(state, fresh)
        rnn.output(fresh)
    return rnn()


@pytest.mark.parametrize("pool", ["sum", "average"])
def test_attention_is_native_and_equals_eager(pool):
    x, source = sequence(width=4), sequence("source", 2)
    source.stop_gradient = False
    results = []
    for backend in ("auto", "eager"):
        states = attend(x, source, backend, pool)
        sources = [source, *fluid.default_main_program().all_parameters()]
        results.append([states, *fluid.gradients(layers.mean(layers.square(states)), sources)])
    for lengths in ([1, 1, 1], [3, 0, 5]):
        feed = {"x": X, "source": lod(noise(sum(lengths), 2), lengths)}
        assert backends(**feed) == {"auto_decoder": "native", "eager_decoder": "eager"}
        found = run(results[0] + results[1], **feed)
        for ours, reference in zip(found, found[len(results[0]) :], strict=False):
            np.testing.assert_allclose(ours, reference, atol=1e-5)


def test_dropout_in_a_block_is_native_and_off_for_test():
    x, rnn = sequence(width=4), layers.DynamicRNN(backend="native")
    with rnn.block():
        rnn.output(layers.dropout(layers.layer_norm(rnn.step_input(x)) * 0.0 + 1.0, 0.25))
    test_program, feed = fluid.default_main_program().clone(True), {"x": lod(noise(500, 4), [500])}
    kept = np.array(run([rnn()], **feed)[0])
    assert np.unique(kept) == pytest.approx([0, 1]) and 0.7 < kept.mean() < 0.8
    assert set(numbers(start().run(test_program, feed, [rnn()], return_numpy=False)[0])) == {0.75}


def test_a_block_that_mixes_rows_warns_with_its_line():
    x, rnn = sequence(), layers.DynamicRNN()
    with rnn.block():
        token = rnn.step_input(x)
        rnn.output(token - layers.reduce_mean(token))
    message = r"DynamicRNN of test_blocks.py:\d+ eagerly. The step mixes the rows"
    with pytest.warns(up.FallbackWarning, match=message):
        (found,) = run([rnn()], x=lod(column(1, 5, 3), [2, 1]))
    assert numbers(found) == [-1, 0, 1]


def test_an_output_of_one_token_static_sequences_gains_their_level():
    x, side, rnn = sequence(), sequence("side"), layers.DynamicRNN()
    with rnn.block():
        token = rnn.step_input(x)
        rnn.output(rnn.static_input(side) + token)
    (found,) = run([rnn()], x=lod(column(1, 2, 3), [1, 2]), side=lod(column(10, 20), [1, 1]))
    assert (numbers(found), found.recursive_sequence_lengths()) == ([11, 22, 23], [[1, 2], [1] * 3])


@pytest.mark.parametrize("level", [0, 1, 2])
def test_three_levels_come_back_whichever_is_stepped_through(level):
    lengths = [[1, 2], [2, 1, 1], [1, 2, 0, 3]]
    x, rnn = sequence(lod_level=3), layers.DynamicRNN(backend="eager")
    with rnn.block():
        rnn.output(rnn.step_input(x, level) + rnn.step_input(x))
    (found,) = run([rnn()], x=lod(column(*range(6)), *lengths))
    assert (numbers(found), found.recursive_sequence_lengths()) == ([0, 2, 4, 6, 8, 10], lengths)


def test_the_last_update_wins_and_stop_gradient_holds_inside_a_block():
    x, rnn = sequence(), layers.DynamicRNN()
    x.stop_gradient = False
    with rnn.block():
        token, total = rnn.step_input(x), rnn.memory(shape=[1])
        rnn.update_memory(total, token)
        rnn.update_memory(total, fresh := total + token)
        rnn.output(fresh)
    total.stop_gradient = True
    sums, slopes = run([rnn(), *fluid.gradients(rnn(), x)], x=lod(column(1, 2, 3), [3]))
    assert (numbers(sums), numbers(slopes)) == ([1, 3, 6], [1, 1, 1])


def test_an_init_may_be_built_inside_the_block_but_not_from_a_step():
    x, boot, rnn = sequence(), dense("boot"), layers.DynamicRNN()
    with rnn.block():
        token = rnn.step_input(x)
        rnn.output(rnn.memory(init=boot * 2.0 + 1.0, need_reorder=True))
        with pytest.raises(ValueError, match="before the first step"):
            rnn.memory(init=token * 2.0)
    assert numbers(run([rnn()], x=lod(noise(3, 1), [1, 2]), boot=column(1, 2))[0]) == [3, 5, 5]


def test_a_blocks_variable_has_no_value_outside_it():
    x, rnn = sequence(), layers.DynamicRNN()
    with rnn.block():
        token = rnn.step_input(x)
    assert rnn() == []
    with pytest.raises(ValueError, match="belongs to a recurrent block"):
        layers.tanh(token)
