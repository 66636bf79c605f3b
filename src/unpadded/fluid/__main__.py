"""Runs a script that was written for Paddle 1.x, with `paddle` resolving to this library."""

from __future__ import annotations

import argparse
import functools
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np

from unpadded.fluid.alias import install_as_paddle
from unpadded.fluid.fetching import OneNumber, convertible
from unpadded.fluid.lod_tensor import LoDTensor

# NumPy 1.24 dropped these, and scripts of Paddle's time are full of them.
_OLD_NUMPY_NAMES = {"int": int, "float": float, "bool": bool, "object": object, "str": str}


def main() -> None:
    parser = argparse.ArgumentParser("python -m unpadded.fluid", description=__doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    script = parser.parse_args(sys.argv[1:2]).script
    if not script.is_file():
        parser.error(f"there is no file {script}")
    install_as_paddle()
    _restore_numpy()
    del sys.argv[0]
    sys.path[0] = str(script.resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _restore_numpy() -> None:
    for name, meaning in _OLD_NUMPY_NAMES.items():
        vars(np).setdefault(name, meaning)
    make_array = np.array

    @functools.wraps(make_array)
    def array(object: Any, *args: Any, **kwargs: Any) -> Any:
        """Keeps `float(np.array(loss))` working, and changes nothing but a fetched number."""
        made = make_array(object, *args, **kwargs)
        return convertible(made) if isinstance(object, (OneNumber, LoDTensor)) else made

    vars(np)["array"] = array


if __name__ == "__main__":
    main()
