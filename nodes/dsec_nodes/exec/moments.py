"""Decides whether the step of a background process stands for its end, or still for its start.

The end of a job is what its caller waits for. That of a server comes when something stops it, after
all the steps that used it, whose changes a fork or a grade at its step must not have.
"""

from collections.abc import Iterable

from dsec_events.model import steps
from dsec_events.model.savepoints import Moment
from dsec_events.model.steps import AnyAction, Ending
from dsec_nodes.exec.execution import Execution


def note_begun(action: AnyAction, under_way: Iterable[Execution]) -> None:
    for execution in under_way:
        if isinstance(action, steps.Signal):
            execution.was_signalled |= execution.step.id == action.process
        elif not isinstance(action, steps.Feed | steps.Note):
            execution.was_overtaken = True


def of_end(execution: Execution, result: Ending) -> Moment:
    is_stopped = execution.was_signalled or result.outcome != "exited"
    is_background = isinstance(run := execution.step.action, steps.Run) and run.background
    return "stop" if is_background and is_stopped and execution.was_overtaken else "end"
