"""Emitting the native code of one loop."""

from unpadded.backends.cpu.kernel.driver import Kernel
from unpadded.backends.cpu.kernel.lanes import LanedKernel
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.target import Target


def emit_kernel(plan: KernelPlan, target: Target, name: str = "run") -> str:
    return str((LanedKernel if plan.lanes > 1 else Kernel)(plan, target, name).module)
