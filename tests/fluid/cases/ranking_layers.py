"""cos_sim, bpr_loss and cumsum with gradients; auc, which accumulates over the batches."""

BATCHES = [
    {
        "x": {"lod": [lengths], "width": 3},
        "y": {"shape": [4, 3]},
        "item": {"lod": [lengths], "below": 3},
        "click": {"dtype": "int64", "data": [[v] for v in clicks]},
    }
    for lengths, clicks in (([3, 1], [1, 0, 0, 1]), ([2, 2], [0, 1, 1, 1]), ([4], [0, 0, 0, 0]))
]


def build(fluid):
    L = fluid.layers
    x, y = fluid.data("x", [None, 3], "float32", lod_level=1), fluid.data("y", [None, 3], "float32")
    item, click = (
        fluid.data("item", [None, 1], "int64", lod_level=1),
        fluid.data("click", [None, 1], "int64"),
    )
    x.stop_gradient = y.stop_gradient = False
    anchor = L.create_parameter([1, 3], "float32", name="anchor")
    fetch = {
        "cos": L.cos_sim(x, y),
        "cos_one_row": L.cos_sim(X=x, Y=anchor),
        "bpr": L.bpr_loss(x, item),
        "cumsum": L.cumsum(x),
        "cumsum_rows": L.cumsum(y, axis=0, exclusive=True, reverse=True),
    }
    loss = L.sums([L.reduce_sum(L.square(value)) for value in fetch.values()])
    probs = L.softmax(L.slice(y, [1], [0], [2]))
    fetch["auc"], fetch["auc_batch"], _ = L.auc(probs, click)
    fetch["coarse"], fetch["coarse_two_batches"], states = L.auc(
        probs, click, num_thresholds=5, slide_steps=2
    )
    fetch["positives"], fetch["negatives"] = states[2:]
    return {"fetch": fetch, "loss": loss, "wrt": [x, y]}
