"""Finding all that a step's behaviour depends on, without running it.

One walk over the step's code, closure, globals and attributes gives a key and the live tensors.
"""

from unpadded.compiler.guards.classes import kind_of
from unpadded.compiler.guards.keys import Fingerprint, fingerprint, look_everywhere, places_of
from unpadded.compiler.guards.places import Place, Places
from unpadded.compiler.guards.snapshot import Snapshot

__all__ = [
    "Fingerprint",
    "Place",
    "Places",
    "Snapshot",
    "fingerprint",
    "kind_of",
    "look_everywhere",
    "places_of",
]
