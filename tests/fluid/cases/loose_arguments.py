"""Things that Paddle lets through: rare activations, a wrong label dtype, one-row broadcasts."""

BATCHES = [
    {
        "x": {"lod": [[3, 1, 2]], "width": 3},
        "row": {"shape": [1, 3]},
        "label": {"lod": [[3, 1, 2]], "below": 3},
    },
    {
        "x": {"lod": [[2]], "width": 3},
        "row": {"shape": [1, 3]},
        "label": {"lod": [[2]], "below": 3},
    },
]


def build(fluid):
    L = fluid.layers
    x = fluid.data("x", [None, 3], "float32", lod_level=1)
    row = fluid.data("row", [None, 3], "float32")  # declared with a batch axis, and fed one row
    label = L.data("label", [1], dtype="float32", lod_level=1)  # fed int64
    x.stop_gradient = row.stop_gradient = False
    hidden = L.fc(x, 3, act="stanh")
    weights = L.fc(hidden, 1, act="sequence_softmax", bias_attr=False)
    shifted = L.elementwise_add(hidden, row)
    scaled = L.elementwise_mul(shifted, L.reduce_mean(x, dim=0, keep_dim=True))
    probs = L.softmax(L.elementwise_mul(scaled, weights, axis=0))
    correct, total = L.create_tensor("int64"), L.create_tensor("int64")
    fetch = {
        "stanh": hidden,
        "stanh_scaled": L.stanh(x, scale_a=0.5, scale_b=2.0),
        "weights": weights,
        "shifted": shifted,
        "row_first": L.elementwise_sub(row, x),
        "accuracy": L.accuracy(probs, label, correct=correct, total=total),
        "correct": correct,
        "total": total,
    }
    return {"fetch": fetch, "loss": L.mean(L.cross_entropy(probs, label)), "wrt": [x, row]}
