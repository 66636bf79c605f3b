"""cond, case, while_loop, and a Switch of three cases with no default."""

BATCHES = [{"x": {"data": [[value, 0.5]]}} for value in (-2.0, 0.25, 3.0)]


def build(fluid):
    L = fluid.layers
    x = fluid.data("x", [None, 2], "float32")
    total = L.reduce_sum(x)
    same, other = L.cond(total > 0, lambda: (x, x * 2), lambda: (x * -1, L.square(x)))
    start = [L.zeros([1], "int64"), L.assign(x)]
    _, power = L.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y * x], start)
    band = L.zeros([1], "float32")
    with L.Switch() as switch:
        for limit in (0.0, 1.0, 2.0):
            with switch.case(total < limit):
                L.fill_constant([1], "float32", limit + 10, out=band)
    chosen = L.case([(total < 0, lambda: x + 1), (total < 1, lambda: x + 2)], lambda: x + 3)
    return {"fetch": {"chosen": chosen, "same": same, "other": other, "power": power, "band": band}}
