"""What `import paddle` gives after `install_as_paddle`."""

from typing import NoReturn

from unpadded import fluid
from unpadded.fluid import decorators as reader
from unpadded.fluid import version
from unpadded.fluid.decorators import batch
from unpadded.fluid.errors import OUT_OF_SCOPE
from unpadded.fluid.paddle import compat, dataset

__all__ = ["batch", "compat", "dataset", "enable_static", "fluid", "reader", "version"]
__version__ = version.full_version


def enable_static() -> None:
    """Programs are always static here. Many scripts gained this call when Paddle 2 came out."""


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"paddle.{name} is not supported. {OUT_OF_SCOPE}")
