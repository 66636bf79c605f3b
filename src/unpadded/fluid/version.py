"""The release of Paddle that this package stands in for."""

from __future__ import annotations

import re

full_version = "1.8.5"
major, minor, patch = full_version.split(".")


def require_version(min_version: str, max_version: str | None = None) -> None:
    """Raises unless 1.8.5 lies between the two."""
    if not _parsed(min_version) <= _parsed(full_version) <= _parsed(max_version or full_version):
        wanted = f"{min_version} to {max_version}" if max_version else f"{min_version} or later"
        raise RuntimeError(
            f"This program needs Paddle {wanted}, and unpadded.fluid is {full_version}."
        )


def _parsed(version: str) -> list[int]:
    if not re.fullmatch(r"\d+(\.\d+){0,3}", version):
        raise ValueError(f"A version reads like '1.6.0', not {version!r}.")
    return [*map(int, version.split(".")), 0, 0, 0][:4]
