"""Calls that scripts make around the model. Each either returns or raises."""

import importlib

import numpy as np


def build(fluid):
    L = fluid.layers

    def expect(got, wanted):
        if got != wanted:
            raise AssertionError(f"{got!r} is not {wanted!r}")

    def loss_as_number():
        loss = L.mean(fluid.data("x", [None, 2], "float32"))
        (value,) = fluid.Executor(fluid.CPUPlace()).run(
            feed={"x": np.full((2, 2), 2.5, "float32")}, fetch_list=[loss]
        )
        expect((isinstance(value, np.ndarray), value.shape), (True, (1,)))
        expect((float(value), int(value), "%.2f" % value, float(value * 2)), (2.5, 2, "2.50", 5.0))  # noqa: UP031

    def submodules():
        homes = {
            "control_flow": "While",
            "nn": "fc",
            "tensor": "concat",
            "ops": "tanh",
            "io": "data",
        }
        for module, name in homes.items():
            expect(
                getattr(importlib.import_module(f"{fluid.__name__}.layers.{module}"), name),
                getattr(L, name),
            )

    def readers():
        def five():
            return iter(range(5))

        expect(list(fluid.io.batch(five, 2)()), [[0, 1], [2, 3], [4]])
        expect(list(fluid.io.batch(five, batch_size=2, drop_last=True)()), [[0, 1], [2, 3]])
        mixed = list(fluid.io.shuffle(five, buf_size=3)())
        expect((sorted(mixed[:3]), sorted(mixed[3:])), ([0, 1, 2], [3, 4]))

    return {
        "attempts": {
            "loss_as_number": loss_as_number,
            "submodules": submodules,
            "readers": readers,
            "empty_batches": lambda: fluid.io.batch(lambda: iter([]), 0),
            "cpu_places": lambda: expect(
                [type(p) for p in fluid.cpu_places(2)], [fluid.CPUPlace] * 2
            ),
            "old_enough": lambda: fluid.require_version("1.6.0"),
            "in_range": lambda: fluid.require_version(min_version="1.8", max_version="1.8.5"),
            "too_old": lambda: fluid.require_version("2.0.0"),
            "too_new": lambda: fluid.require_version("1.5.0", "1.7.2"),
            "not_a_version": lambda: fluid.require_version("latest"),
            "no_such_model": lambda: fluid.io.load_inference_model(
                "no-such-model", fluid.Executor(fluid.CPUPlace())
            ),
        }
    }
