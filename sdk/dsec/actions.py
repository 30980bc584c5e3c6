"""The kinds of action that a `Step` can record. Each class has a `kind` that names it."""

from dsec_events.model.steps import (
    Action,
    Feed,
    Note,
    Recover,
    Remove,
    Rewind,
    Run,
    SetNetwork,
    Signal,
    Snapshot,
    StartMain,
    StopMain,
    Unpack,
    Write,
    WriteConsole,
)

__all__ = [
    "Action",
    "Feed",
    "Note",
    "Recover",
    "Remove",
    "Rewind",
    "Run",
    "SetNetwork",
    "Signal",
    "Snapshot",
    "StartMain",
    "StopMain",
    "Unpack",
    "Write",
    "WriteConsole",
]
