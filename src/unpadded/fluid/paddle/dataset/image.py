"""Reading an image, for text recognition."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def load_image(file: str, is_color: bool = True) -> Any:
    """`[height, width, 3]` in BGR order, or `[height, width]`. As in Paddle, it needs OpenCV."""
    return import_module("cv2").imread(file, int(is_color))
