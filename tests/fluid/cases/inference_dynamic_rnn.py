"""A saved model with an attending DynamicRNN: a static input, three memories and two outputs."""

import runpy
from pathlib import Path

inference_case = runpy.run_path(str(Path(__file__).parent / "support" / "saved.py"))[
    "inference_case"
]

BATCHES = [
    {"words": {"lod": [[2, 4, 1, 4]], "below": 7}, "notes": {"lod": [[3, 1, 2, 2]], "width": 2}},
    {"words": {"lod": [[3]], "below": 7}, "notes": {"lod": [[2]], "width": 2}},
]


def network(fluid):
    L = fluid.layers
    words = fluid.data("words", [None, 1], "int64", lod_level=1)
    notes = fluid.data("notes", [None, 2], "float32", lod_level=1)
    vectors = L.dropout(L.embedding(words, [7, 3], padding_idx=0), 0.25)
    start = L.fc(L.sequence_pool(notes, "average"), 2, act="tanh")
    rnn = L.DynamicRNN()
    with rnn.block():
        word, keys = rnn.step_input(vectors), rnn.static_input(notes)
        state = rnn.memory(init=start, need_reorder=True)
        h, c = rnn.memory(shape=[2]), rnn.memory(shape=[2], value=0.5)
        weights = L.sequence_softmax(
            L.fc(L.tanh(keys + L.sequence_expand(state, keys)), 1, bias_attr=False)
        )
        context = L.sequence_pool(L.elementwise_mul(keys, L.reshape(weights, [-1]), axis=0), "sum")
        new_state = L.gru_unit(L.fc([word, context], 6), state, 6)[0]
        new_h, new_c = L.lstm_unit(new_state, h, c, forget_bias=1.0)
        for old, new in ((state, new_state), (h, new_h), (c, new_c)):
            rnn.update_memory(old, new)
        rnn.output(new_state, new_h)
    states, hidden = rnn()
    probs = L.fc(L.sequence_last_step(hidden), 3, act="softmax")
    label = fluid.data("label", [None, 1], "int64")
    fluid.optimizer.Adam(0.01).minimize(
        L.mean(L.cross_entropy(probs, label))
    )  # saving prunes all this
    return [probs, states]


def build(fluid):
    layouts = {"separate": {}, "combined": {"params_filename": "__params__"}}
    return inference_case(fluid, network, ["words", "notes"], ["probs", "states"], layouts)
