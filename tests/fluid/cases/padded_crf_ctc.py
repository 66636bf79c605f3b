"""The CRF, CTC and edit distance on padded rows with lengths."""

BATCHES = [
    {
        "x": {"shape": [3, 5, 4]},
        "tags": {"shape": [3, 5], "below": 3},
        "lengths": {"dtype": "int64", "data": [5, 2, 4]},
        "short": {"dtype": "int64", "data": [2, 1, 2]},
    }
]


def build(fluid):
    L = fluid.layers
    x, tags = fluid.data("x", [None, 5, 4], "float32"), fluid.data("tags", [None, 5], "int64")
    lengths, short = (fluid.data(name, [None], "int64") for name in ("lengths", "short"))
    scores = L.fc(x, 4, num_flatten_dims=2) * 3.0
    cost = L.linear_chain_crf(scores, tags, fluid.ParamAttr("moves"), lengths)
    path = L.crf_decoding(scores, fluid.ParamAttr("moves"), length=lengths)
    ctc = L.warpctc(L.transpose(scores, [1, 0, 2]), L.cast(tags, "int32"), 3, False, lengths, short)
    greedy, kept = L.ctc_greedy_decoder(scores, 3, lengths, padding_value=9)
    distance, _ = L.edit_distance(path, tags, False, None, lengths, short)
    fetch = {"cost": cost, "path": path, "ctc": ctc, "greedy": greedy, "kept": kept}
    return {"fetch": {**fetch, "distance": distance}, "loss": L.mean(cost) + L.mean(ctc)}
