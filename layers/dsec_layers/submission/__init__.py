"""A submission: those of a rollout's changes that arrive in its grader.

`names.py` says what some well-known files are, `places.py` has the rules, and `outline.py` reads
the task's layers.
"""

from dsec_layers.submission.outline import test_folders, top_folders
from dsec_layers.submission.places import Review

__all__ = ["Review", "test_folders", "top_folders"]
