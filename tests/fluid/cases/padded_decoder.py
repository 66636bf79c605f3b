"""dynamic_decode with a BeamSearchDecoder whose cell attends to a tiled memory."""

BATCHES = [{"memory": {"shape": [3, 4, 3]}}, {"memory": {"shape": [1, 2, 3]}}]
WORDS, BEAM = 6, 3


def build(fluid):
    L = fluid.layers
    memory = fluid.data("memory", [None, None, 3], "float32")

    class Attending(L.RNNCell):
        def __init__(self):
            self.cell = L.GRUCell(3)

        def call(self, token, state, keys):
            weights = L.softmax(L.matmul(L.unsqueeze(state, [1]), keys, transpose_y=True))
            context = L.squeeze(L.matmul(weights, keys), [1])
            return self.cell(L.concat([token, context], 1), state)

    decoder = L.BeamSearchDecoder(
        Attending(),
        0,
        1,
        BEAM,
        lambda ids: fluid.embedding(ids, [WORDS, 2], param_attr="table") * 3.0,
        lambda hidden: L.fc(hidden, WORDS, num_flatten_dims=2) * 3.0,
    )
    keys = decoder.tile_beam_merge_with_batch(memory, BEAM)
    start = L.reduce_mean(memory, 1)
    ids, state, lengths = L.dynamic_decode(decoder, start, 4, return_length=True, keys=keys)
    return {"fetch": {"ids": ids, "scores": state.log_probs, "lengths": lengths}}
