"""A kernel reaches its constants by 32-bit offsets, so the two have to be loaded side by side."""

import subprocess
import sys

import pytest

# As in a process that holds gigabytes: there are free pages on one side of them, where constants
# fit, and room for the code only on the other. A linker that parts the two aborts the process.
SCATTERED_MEMORY = """
import mmap, torch, unpadded as up
from unpadded.backends.cpu import jit

def reserve(size):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=0)

def fill_gaps():
    return [reserve(size) for size in (2**20, 2**16, mmap.PAGESIZE) for _ in range(1000)]

def scattering_engine():
    near, gigabytes, far = fill_gaps(), reserve(2**33), fill_gaps()
    del near[-100::2]
    held.extend([near, gigabytes, far])
    return engine

held, engine, jit._engine = [], jit._engine(), scattering_engine
ours, theirs, x = up.nn.LSTM(16, 32), torch.nn.LSTM(16, 32), torch.randn(5, 2, 16)
theirs.load_state_dict(ours.state_dict())
torch.testing.assert_close(ours(x), theirs(x))
assert held, "Nothing was linked."
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux places mappings")
def test_kernel_loads_when_free_memory_is_scattered():
    subprocess.run([sys.executable, "-c", SCATTERED_MEMORY], check=True)
