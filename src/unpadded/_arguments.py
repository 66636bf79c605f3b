"""Checks of the plain numbers that public functions take."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import Any

import numpy as np


def checked_integer(value: Any, name: str, *, least: int) -> int:
    if isinstance(value, (bool, np.bool_)) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if (integer := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, but is {integer}.")
    return integer


def checked_number(value: Any, name: str, *, least: float = -math.inf) -> float:
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite, but is {number}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number
