"""The smaller layers that sequence programs use, and Python's indexing and operators."""

BATCHES = [
    {
        "x": {"lod": [[3, 1, 2]], "width": 4},
        "ids": {"lod": [[3, 1, 2]], "below": 4},
        "images": {"shape": [2, 2, 5, 6]},
    }
]


def build(fluid):
    L = fluid.layers
    x = fluid.data("x", [None, 4], "float32", lod_level=1)
    ids = fluid.data("ids", [None, 1], "int64", lod_level=1)
    images = fluid.data("images", [None, 2, 5, 6], "float32")
    x.stop_gradient = images.stop_gradient = False
    smooth = L.label_smooth(L.one_hot(ids, 4), epsilon=0.2)
    maps = L.conv2d(images, 4, [2, 3], stride=[1, 2], padding=1, dilation=[2, 1], groups=2)
    floats = {
        "brelu": L.brelu(x, -0.3, 0.4),
        "thresholded": L.thresholded_relu(x, 0.2),
        "tiled": L.expand_as(images[:, :1], images),
        "rank": L.rank_loss(L.cast(ids > 1, "float32"), x[:, :1], x[:, 1:2]),
        "margin": L.margin_rank_loss(L.cast(ids > 1, "float32") * 2 - 1, x[:, :1], x[:, 1:2], 0.3),
        "mse": L.mse_loss(x, L.tanh(x)),
        "erf": L.erf(x),
        "tanh_shrink": L.tanh_shrink(x),
        "l2": L.l2_normalize(x, 1, epsilon=0.1),
        "log_loss": L.log_loss(L.sigmoid(x[:, :1]), L.cast(ids > 1, "float32")),
        "pad": L.pad(x, [0, 1, 2, 0], 0.5),
        "row_conv": L.row_conv(x, 2),
        "bilinear": L.bilinear_tensor_product(x, L.tanh(x), 2),
        "unstack": L.elementwise_sub(*L.unstack(images, 1)),
        "scaled": L.scale(x, L.fill_constant([1], "float32", 1.5), 0.5, False),
        "index": images[1, :, -1, 2:],
        "strides": L.strided_slice(images, [2, 3], [4, 1], [0, 6], [-2, 2]),
        "arithmetic": (2 - images) / 3 + 1 / (images * images + 1) + 2**images,
        "maps": maps,
        "average": L.pool2d(maps, 3, "avg", 2, 1),
        "inclusive": L.pool2d(maps, 3, "avg", 2, 1, exclusive=False),
        "global": L.pool2d(maps, pool_type="max", global_pooling=True),
        "windows": L.im2sequence(images, [2, 3], [2, 2], [1, 0, 0, 1]),
        "glu": fluid.nets.glu(x),
    }
    others = {
        "smooth": smooth,
        "where": L.where(x > 0.5),
        "deeper": L.lod_append(x, [0, 1, 2, 3, 4, 5, 6]),
        "sign": L.sign(x),
        "clipped": L.clip_by_norm(x, 1.0),
        "order": L.argsort(x, descending=True)[1],
        "grams": L.sequence_enumerate(ids, 2, 7),
        "range": L.range(1, L.shape(x)[0], 2, "int32"),
        "hot": fluid.one_hot(ids, 4),
        "picked": L.gather_nd(x, L.concat([ids, ids], 1)),
    }
    loss = L.sums([L.reduce_sum(L.square(value)) for value in floats.values()])
    return {"fetch": {**floats, **others}, "loss": loss, "wrt": [x, images]}
