"""A saved model with each kind of block: nested DynamicRNNs, a StaticRNN and a beam search."""

import runpy
from pathlib import Path

inference_case = runpy.run_path(str(Path(__file__).parent / "support" / "saved.py"))[
    "inference_case"
]

BATCHES = [
    {"words": {"lod": [[2, 1], [2, 3, 1]], "below": 5}},
    {"words": {"lod": [[1], [4]], "below": 5}},
]


def network(fluid):
    L = fluid.layers
    words = fluid.data("words", [None, 1], "int64", lod_level=2)
    vectors = L.embedding(words, [5, 3])
    outer = L.DynamicRNN()
    with outer.block():
        sentence, topic = outer.step_input(vectors), outer.memory(shape=[3])
        inner = L.DynamicRNN()
        with inner.block():
            word = inner.step_input(sentence)
            state = inner.memory(init=topic, need_reorder=True)
            fresh = L.fc([word, state], 3, act="tanh")
            inner.update_memory(state, fresh)
            inner.output(fresh)
        last = L.sequence_last_step(inner())
        outer.update_memory(topic, last)
        outer.output(last)
    both = L.dynamic_lstm(L.fc(outer(), 12), 12, is_reverse=True)[0]
    padded, lengths = L.sequence_pad(both, L.zeros([1], "float32"))
    _, summary = L.rnn(L.GRUCell(3, name="encoder"), padded, sequence_length=lengths)
    decoder = L.BeamSearchDecoder(
        L.GRUCell(3, name="decoder"),
        0,
        1,
        2,
        lambda ids: fluid.embedding(ids, [5, 2], param_attr="table"),
        lambda hidden: L.fc(hidden, 5, num_flatten_dims=2) * 3.0,
    )
    ids, _ = L.dynamic_decode(decoder, summary, 3)
    return [summary, ids, L.cond(L.mean(summary) > 0, lambda: summary * 2, lambda: summary - 1)]


def build(fluid):
    layouts = {"model": {"model_filename": "program", "params_filename": "weights"}}
    return inference_case(fluid, network, ["words"], ["summary", "ids", "branch"], layouts)
