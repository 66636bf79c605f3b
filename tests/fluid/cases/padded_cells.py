"""GRUCell and LSTMCell under layers.rnn, with lengths, reversed, and with a cell of one's own."""

BATCHES = [
    {"x": {"shape": [3, 4, 2]}, "lengths": {"dtype": "int64", "data": [4, 1, 3]}},
    {"x": {"shape": [2, 2, 2]}, "lengths": {"dtype": "int64", "data": [1, 2]}},
]


def build(fluid):
    L = fluid.layers
    x = fluid.data("x", [None, None, 2], "float32")
    lengths = fluid.data("lengths", [None], "int64")

    class Biased(L.RNNCell):
        def __init__(self):
            self.cell = L.GRUCell(3, fluid.ParamAttr("own.w"), fluid.ParamAttr("own.b"), name="own")

        def call(self, token, state, extra):
            return self.cell(L.concat([token, extra], 1), state)

    forward, last = L.rnn(L.GRUCell(3), x, sequence_length=lengths)
    backward, (h, c) = L.rnn(L.LSTMCell(3), x, sequence_length=lengths, is_reverse=True)
    own, _ = L.rnn(Biased(), L.transpose(forward, [1, 0, 2]), h, time_major=True, extra=last)
    fetch = {"forward": forward, "last": last, "backward": backward, "h": h, "c": c, "own": own}
    mask = L.sequence_mask(lengths, L.shape(x)[1], "float32")
    return {"fetch": fetch, "loss": L.reduce_sum(backward * mask) + L.reduce_sum(own)}
