"""contrib's basic_gru and basic_lstm: two layers, two directions, lengths and initial states."""

BATCHES = [
    {
        "x": {"shape": [3, 4, 2]},
        "start": {"shape": [4, 3, 2]},
        "lengths": {"dtype": "int64", "data": [4, 1, 3]},
    }
]


def build(fluid):
    L, stacks = fluid.layers, fluid.contrib.layers
    x = fluid.data("x", [None, None, 2], "float32")
    start = fluid.data("start", [4, None, 2], "float32")
    lengths = fluid.data("lengths", [None], "int64")
    gru = stacks.basic_gru(x, None, 2, 2, lengths, param_attr=fluid.ParamAttr("gru"))
    lstm = stacks.basic_lstm(x, start, start * 0.5, 2, 2, lengths, bidirectional=True)
    fetch = dict(zip(("gru", "gru_h", "lstm", "lstm_h", "lstm_c"), gru + lstm))
    return {"fetch": fetch, "loss": L.sums([L.reduce_sum(L.square(v)) for v in fetch.values()])}
