"""What a loop and its kernel agree on, when a row stands for a *group* of sequences.

Each sequence has a lane. The kernel takes a group through one *stretch* of steps after another.
"""

import torch

from unpadded.compiler.ir import Rate, build

LANES = 16
STRETCH_ROWS = 128

# Inputs that the kernel makes itself: the step within the stretch, and how many each lane has.
TIME = build.placeholder("time", 1, torch.int32, Rate.STEP)
LENGTHS = build.placeholder("lengths", LANES, torch.int32, Rate.STEP)
