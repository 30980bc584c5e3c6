"""Slow work for projects, shared out so that no one project can take all of it."""

from dsec_events.errors import Unavailable
from dsec_layers import turns

MAX_RUNNING, MAX_PROJECT_RUNNING = 4, 2
MAX_JOBS, MAX_PROJECT_JOBS = 1024, 256
"""How many may be running, or waiting for their turn."""


class Turns(turns.Turns):
    def __init__(self) -> None:
        super().__init__(MAX_RUNNING, MAX_PROJECT_RUNNING)


def require_room(project: str, busy: list[str], jobs: str) -> None:
    """`busy` has the project of each job that is under way."""
    if busy.count(project) >= MAX_PROJECT_JOBS:
        raise Unavailable(f"this project has {MAX_PROJECT_JOBS} {jobs} under way. Try again later.")
    if len(busy) >= MAX_JOBS:
        raise Unavailable(f"{MAX_JOBS} {jobs} are under way. Try again later.")
