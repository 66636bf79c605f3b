"""Runs a script that was written for Paddle 1.x, with `paddle` resolving to this library."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

import numpy as np

from unpadded.fluid.alias import install_as_paddle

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
    for name, meaning in _OLD_NUMPY_NAMES.items():
        vars(np).setdefault(name, meaning)
    del sys.argv[0]
    sys.path[0] = str(script.resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
