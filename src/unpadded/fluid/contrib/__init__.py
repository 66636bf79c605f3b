"""What sequence programs take from `fluid.contrib`."""

from unpadded.fluid.contrib import layers
from unpadded.fluid.contrib.memory import memory_usage
from unpadded.fluid.errors import unsupported_names

__all__ = ["layers", "memory_usage"]
__getattr__ = unsupported_names(__name__)
