"""The Python objects that a step can reach: finding them, guarding them, and copying them."""

from unpadded.steps.reach.code import is_proxy, kind_of
from unpadded.steps.reach.guard import Guard
from unpadded.steps.reach.holders import ATOMS, GENERATORS, MAX_ITEMS, Sealed
from unpadded.steps.reach.private_copy import Change, PrivateCopy
from unpadded.steps.reach.routes import ALL_ITEMS, Route, spell
from unpadded.steps.reach.walk import Walk, walk

__all__ = [
    "ALL_ITEMS",
    "ATOMS",
    "GENERATORS",
    "MAX_ITEMS",
    "Change",
    "Guard",
    "PrivateCopy",
    "Route",
    "Sealed",
    "Walk",
    "is_proxy",
    "kind_of",
    "spell",
    "walk",
]
