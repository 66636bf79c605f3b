"""fluid.load of .pdparams files that were pickled again with other protocols."""

import os
import pickle
from os.path import join

BATCHES = [{"x": {"shape": [2, 2]}}]
PROTOCOLS = (0, 1, 4, 5)


def build(fluid):
    y = fluid.layers.fc(fluid.data("x", [None, 2], "float32"), 3)
    main = fluid.default_main_program()

    def save(exe, root):
        fluid.save(main, join(root, "original"))
        with open(join(root, "original.pdparams"), "rb") as file:
            arrays = pickle.load(file)
        for suffix in ("pdparams", "pdopt"):
            os.remove(join(root, f"original.{suffix}"))
        for protocol in PROTOCOLS:
            if protocol <= pickle.HIGHEST_PROTOCOL:
                with open(join(root, f"protocol{protocol}.pdparams"), "wb") as file:
                    pickle.dump(arrays, file, protocol)

    def loader(protocol):
        # Python 3.7 can neither write nor read protocol 5, so there protocol 4 stands in.
        name = f"protocol{min(protocol, pickle.HIGHEST_PROTOCOL)}"
        return lambda exe, root: fluid.load(main, join(root, name), exe)

    return {
        "fetch": {"y": y},
        "save": save,
        "loaders": {f"protocol{p}": loader(p) for p in PROTOCOLS},
    }
