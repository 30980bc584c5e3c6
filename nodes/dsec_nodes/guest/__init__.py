"""The node's client for the init, which runs inside every sandbox, whatever its backend.

docs/init.md describes both sides of the protocol.
"""

from dsec_nodes.guest import applets
from dsec_nodes.guest.client import InitClient
from dsec_nodes.guest.errors import (
    BadProgram,
    InitAbsent,
    InitClosed,
    InitError,
    InitFull,
    InitGone,
    InitViolation,
    NoShell,
    ShellBusy,
    UnknownHandle,
)
from dsec_nodes.guest.process import (
    Chunk,
    Exit,
    Failure,
    File,
    Kind,
    Program,
    Progress,
    Stage,
    StdinState,
    Times,
)
from dsec_nodes.guest.reconnecting import ReconnectingChannel
from dsec_nodes.guest.refusals import Refusal
from dsec_nodes.guest.shell import Shell

__all__ = [
    "BadProgram",
    "Chunk",
    "Exit",
    "Failure",
    "File",
    "InitAbsent",
    "InitClient",
    "InitClosed",
    "InitError",
    "InitFull",
    "InitGone",
    "InitViolation",
    "Kind",
    "NoShell",
    "Program",
    "Progress",
    "ReconnectingChannel",
    "Refusal",
    "Shell",
    "ShellBusy",
    "Stage",
    "StdinState",
    "Times",
    "UnknownHandle",
    "applets",
]
