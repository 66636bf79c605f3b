"""The examples of Paddle's DynamicRNN page, at their full size. `cases/errors_*` has its errors."""

import numpy as np
import pytest

import unpadded.fluid as fluid
from tests.fluid.programs import column, dense, lod, noise, run, sequence, stored
from unpadded.fluid import layers
from unpadded.fluid.building import Layer
from unpadded.fluid.values import levels_of, rows_of

LENGTHS = [2, 1, 3]
X = lod(column(0, 0, 1, 2, 2, 2), LENGTHS)


def watch(variable):
    """The lengths and rows that a variable of a block has, at each step."""
    seen = []

    def kernel(value):
        lengths = [level.lengths.tolist() for level in levels_of(value)]
        seen.append((lengths, rows_of(value).flatten().tolist()))
        return value

    Layer("watch").emit(kernel, [variable], lod="read", specs=[variable.spec])
    return seen


def test_a_step_holds_the_running_sequences_longest_first():
    rnn = layers.DynamicRNN(backend="eager")
    with rnn.block():
        token = rnn.step_input(sequence())
        seen = watch(token)
        rnn.output(token)
    run([rnn()], x=X)
    assert seen == [([], [2, 0, 1]), ([], [2, 0]), ([], [2])]


@pytest.mark.parametrize(
    ("side", "lod_level", "steps"),
    [
        (
            lod(column(0, 0, 0, 1, 2, 2), [3, 1, 2]),
            1,
            [([[2, 3, 1]], [2, 2, 0, 0, 0, 1]), ([[2, 3]], [2, 2, 0, 0, 0]), ([[2]], [2, 2])],
        ),
        (column(0, 1, 2), 0, [([], [2, 0, 1]), ([], [2, 0]), ([], [2])]),
    ],
)
def test_a_static_input_is_reordered_and_shrinks(side, lod_level, steps):
    rnn = layers.DynamicRNN(backend="eager")
    with rnn.block():
        rnn.output(rnn.step_input(sequence()))
        seen = watch(rnn.static_input(sequence("side", lod_level=lod_level)))
    run([rnn()], x=X, side=side)
    assert seen == steps


def by_hand(cell, tokens, starts):
    states = []
    for rows, state in zip(np.split(tokens, np.cumsum(LENGTHS)[:-1]), starts, strict=True):
        for row in rows:
            states.append(state := cell(row, state))
    return np.array(states)


def affine(row, state):
    return row @ stored("fc_0.w_0") + state @ stored("fc_0.w_1") + stored("fc_0.b_0")


def test_the_embedding_example():
    vectors = layers.embedding(input=sequence(dtype="int64"), size=[65536, 32], is_sparse=True)
    rnn = layers.DynamicRNN()
    with rnn.block():
        word, state = rnn.step_input(vectors), rnn.memory(shape=[200])
        fresh = layers.fc(input=[word, state], size=200, act="relu")
        rnn.update_memory(ex_mem=state, new_mem=fresh)
        rnn.output(fresh)
    ids = np.array([65535, 0, 7, 7, 300, 9])
    (states,) = run([rnn()], x=lod(ids[:, None], LENGTHS))
    tokens = stored("embedding_0.w_0")[ids]
    expected = by_hand(lambda *pair: affine(*pair).clip(0), tokens, np.zeros((3, 200)))
    np.testing.assert_allclose(states, expected, atol=1e-6)
    assert states.recursive_sequence_lengths() == [LENGTHS]


@pytest.mark.parametrize("is_booted", [True, False])
def test_the_memory_examples(is_booted):
    x, boot = sequence(width=32), dense("boot", 10)
    rnn = layers.DynamicRNN()
    with rnn.block():
        word = rnn.step_input(x)
        if is_booted:
            state = rnn.memory(init=boot, need_reorder=True)
        else:
            state = rnn.memory(shape=[10], dtype="float32", value=0)
        fresh = layers.fc(input=[word, state], size=10, act="tanh")
        rnn.update_memory(ex_mem=state, new_mem=fresh)
        rnn.output(fresh)
    (states,) = run([rnn()], x=lod(noise(6, 32), LENGTHS), boot=noise(3, 10))
    expected = by_hand(lambda *pair: np.tanh(affine(*pair)), noise(6, 32), noise(3, 10) * is_booted)
    np.testing.assert_allclose(states, expected, atol=1e-5)


def decoder(with_states):
    x, source, boot = sequence(width=32), sequence("source", 32), dense("boot", 10)
    rnn = layers.DynamicRNN()
    with rnn.block():
        word, context = rnn.step_input(x), rnn.static_input(source)
        state = rnn.memory(init=boot, need_reorder=True)
        gates = layers.fc(input=context, size=30) + layers.fc(input=word, size=30)
        fresh, _, _ = layers.gru_unit(input=gates, hidden=state, size=30)
        rnn.update_memory(ex_mem=state, new_mem=fresh)
        probs = layers.fc(input=fresh, size=10, bias_attr=True, act="softmax")
        rnn.output(*[fresh] * with_states, probs)
    return rnn()


def gru(gates, h):
    flat = stored("gru_unit_0.w_0").ravel()
    u, r = np.split(1 / (1 + np.exp(-gates[:20] - h @ flat[:200].reshape(10, 20))), 2)
    return (1 - u) * h + u * np.tanh(gates[20:] + (r * h) @ flat[200:].reshape(10, 10))


@pytest.mark.parametrize("with_states", [False, True])
def test_the_decoder_examples(with_states):
    probs = decoder(with_states)[1] if with_states else decoder(with_states)
    feed = {"x": lod(noise(6, 32), LENGTHS), "source": lod(noise(3, 32), [1, 1, 1])}
    found, last = run([probs, layers.sequence_last_step(probs)], **feed, boot=noise(3, 10))
    context = noise(3, 32).repeat(LENGTHS, 0) @ stored("fc_0.w_0")
    states = by_hand(gru, context + noise(6, 32) @ stored("fc_1.w_0"), noise(3, 10))
    odds = np.exp(states @ stored("fc_2.w_0"))
    expected = odds / odds.sum(1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(last, expected[[1, 2, 5]], atol=1e-5)


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
@pytest.mark.parametrize(("lengths", "source"), [(LENGTHS, [3, 1, 2]), ([3], [2])])
def test_the_decoder_with_longer_static_sequences_is_a_shape_error(lengths, source):
    feed = {"x": lod(noise(sum(lengths), 32), lengths), "boot": noise(len(lengths), 10)}
    message = (
        r"(?s)rows, but must have as many.*elementwise_add.*test_specification.py:\d+\s+gates ="
    )
    with pytest.raises(fluid.core.EnforceNotMet, match=message):
        run([decoder(False)], **feed, source=lod(noise(sum(source), 32), source))
