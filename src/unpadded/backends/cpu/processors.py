"""The processors that code can be made for by name.

LLVM does not tell which features a name implies, and may end the process over one that it does not
know. So these are listed, with the features that choose among our own instructions.
"""

from __future__ import annotations

from unpadded.backends.cpu.target import Target, host

_AVX2 = "+ssse3,+avx,+avx2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw"
_FAMILIES = [
    ("x86_64", "+sse2", "x86-64"),
    ("x86_64", "+ssse3", "x86-64-v2 nehalem silvermont goldmont tremont"),
    ("x86_64", _AVX2, "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3"),
    ("x86_64", f"{_AVX2},+avxvnni", "alderlake raptorlake meteorlake sierraforest"),
    ("x86_64", _AVX512, "x86-64-v4 skylake-avx512"),
    ("x86_64", f"{_AVX512},+avx512vnni", "cascadelake icelake-client icelake-server tigerlake"),
    (
        "x86_64",
        f"{_AVX512},+avx512vnni,+avx512bf16",
        "cooperlake sapphirerapids emeraldrapids graniterapids znver4 znver5",
    ),
    ("aarch64", "+neon", "cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73"),
    (
        "aarch64",
        "+neon,+dotprod",
        "cortex-a55 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1",
    ),
]
PROCESSORS = {cpu: family[:2] for family in _FAMILIES for cpu in family[2].split()}


def target_named(cpu: str) -> Target:
    """For this machine's operating system."""
    if cpu == host().cpu and cpu not in PROCESSORS:
        return host()
    if not isinstance(cpu, str) or cpu not in PROCESSORS:
        raise ValueError(
            f"cpu is {cpu!r}, but must be None for this machine, or one of {', '.join(PROCESSORS)}."
        )
    architecture, features = PROCESSORS[cpu]
    return Target(f"{architecture}-{host().triple.partition('-')[2]}", cpu, features)
