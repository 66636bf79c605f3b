"""Readers of Paddle's sequence data sets, from its cache folder. Nothing is downloaded."""

from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.paddle.dataset import (
    common,
    conll05,
    image,
    imdb,
    imikolov,
    movielens,
    wmt14,
    wmt16,
)

__all__ = ["common", "conll05", "image", "imdb", "imikolov", "movielens", "wmt14", "wmt16"]
__getattr__ = unsupported_names(__name__)
