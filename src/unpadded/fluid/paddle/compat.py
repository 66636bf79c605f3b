"""Paddle's conversions between text and bytes."""

from __future__ import annotations

from typing import Any


def to_text(obj: Any, encoding: str = "utf-8") -> Any:
    if isinstance(obj, (list, set)):
        return type(obj)(to_text(item, encoding) for item in obj)
    return obj.decode(encoding) if isinstance(obj, bytes) else obj


def to_bytes(obj: Any, encoding: str = "utf-8") -> Any:
    if isinstance(obj, (list, set)):
        return type(obj)(to_bytes(item, encoding) for item in obj)
    return obj.encode(encoding) if isinstance(obj, str) else obj
