"""Grading: a rollout's files, without its processes, judged in a sandbox of their own.

`call.py` has the steps of one grade. It takes the files (`submission.py`), runs the command on them
(`grader.py`), reads what the tests said (`reports.py`) and decides on the reward (`verdict.py`).
"""

from dsec.grading.call import grade, request_of
from dsec.grading.outcome import Grade

__all__ = ["Grade", "grade", "request_of"]
