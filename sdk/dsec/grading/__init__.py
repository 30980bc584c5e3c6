"""Grading: judges a rollout's files, without its processes, in a sandbox of their own.

Start at `call.py`, which has the steps of one grade. It collects the files (`collection.py`),
starts a grader with them (`graders.py`), runs the command there (`run.py`), parses the test results
(`reports.py`) and decides on the reward (`verdict.py`). For a member of a composition,
`composed/` puts the other services around the grader.
"""

from dsec.grading.call import grade
from dsec.grading.outcome import Grade
from dsec.grading.request import GradeOptions, request_of

__all__ = ["Grade", "GradeOptions", "grade", "request_of"]
