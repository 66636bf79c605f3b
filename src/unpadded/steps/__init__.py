"""The compiled step, and finding the one that a Python callable has."""
