"""What the log remembers: histories, past states, exports and re-execution.

A function that takes a client blocks if given a `Client`, and is awaited if given an `AsyncClient`.
"""

from dsec_replay.recording import Recording, load

__all__ = [
    "Recording",
    "load",
]
