"""Centred RMSProp with momentum, under noam_decay."""

BATCHES = [{"x": {"shape": [rows, 3]}} for rows in (2, 4, 3, 2)]


def build(fluid):
    L = fluid.layers
    loss = L.mean(L.square(L.fc(fluid.data("x", [None, 3], "float32"), 2, act="tanh") - 0.5))
    return {
        "loss": loss,
        "optimizer": fluid.optimizer.RMSProp(L.noam_decay(64, 2), 0.8, 1e-3, 0.5, centered=True),
    }
