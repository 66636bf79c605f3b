"""Three steps of a text recogniser: convolutions, im2sequence, two GRUs and warpctc."""

CLASSES = 3  # and the blank comes after them


def batch(labels):
    flat = [[v] for label in labels for v in label]
    return {
        "pixels": {"shape": [len(labels), 1, 4, 10]},
        "label": {"lod": [[len(label) for label in labels]], "dtype": "int32", "data": flat},
    }


BATCHES = [batch([[0, 2], [1, 1, 2]]), batch([[2], [0, 1], [1, 0]]), batch([[2, 2], [0]])]


def build(fluid):
    L = fluid.layers
    pixels = L.data("pixels", [1, 4, 10], dtype="float32")
    label = L.data("label", [1], dtype="int32", lod_level=1)
    maps = L.batch_norm(L.conv2d(pixels, 2, 3, padding=1, bias_attr=False), act="relu")
    maps = L.pool2d(maps, 2, "max", pool_stride=2, ceil_mode=True)
    maps = L.conv2d(maps, 2, [1, 3], padding=[0, 1], act="tanh")
    columns = L.im2sequence(maps, filter_size=[maps.shape[2], 1], stride=[1, 1])
    both = [L.dynamic_gru(L.fc(columns, 6), 2, is_reverse=back) for back in (False, True)]
    logits = L.fc(both, CLASSES + 1)
    cost = L.warpctc(logits, label, blank=CLASSES, norm_by_times=True)
    decoded = L.ctc_greedy_decoder(logits, blank=CLASSES)
    distance, count = L.edit_distance(decoded, L.cast(label, "int64"))
    return {
        "fetch": {
            "columns": columns,
            "cost": cost,
            "decoded": decoded,
            "distance": distance,
            "count": count,
        },
        "loss": L.reduce_sum(cost),
        "optimizer": fluid.optimizer.Momentum(0.1, 0.9),
    }
