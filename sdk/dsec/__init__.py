"""Sandboxes for training and evaluating LLM agents.

with dsec.Client() as client, client.create("python") as sandbox:
    print(sandbox.run("python3 -V").text)
"""

from dsec.build.failures import BuildFailed
from dsec.client import AsyncClient, Client
from dsec.console import AsyncConsole, Console
from dsec.forward import AsyncForward, Forward
from dsec.grading import Grade
from dsec.jobs import AsyncJob, Job
from dsec.layers import LeakWarning
from dsec.process import AsyncProcess, Output, OutputDropped, Process
from dsec.report import Report
from dsec.result import Result
from dsec.rollouts import AsyncRollouts, Rollouts
from dsec.rows import Rows
from dsec.sandbox import AsyncSandbox, Sandbox
from dsec.shell import AsyncShell, Shell
from dsec.snapshots import Changes
from dsec.worker import Rollout
from dsec_events.calls import Entry
from dsec_events.errors import (
    Conflict,
    DiskFull,
    Error,
    FileError,
    InvalidRequest,
    IsADirectory,
    NotADirectory,
    NotFound,
    OutcomeUnknown,
    PermissionDenied,
    QuotaExceeded,
    SandboxEnded,
    SandboxLost,
    Unauthorized,
    Unavailable,
    UploadLost,
)
from dsec_events.jobs import JobInfo
from dsec_events.nodes import Membership
from dsec_events.projects import ProjectInfo
from dsec_events.requests import History, ImageInfo, SandboxInfo, Status
from dsec_events.spec import Quota, Vmm
from dsec_events.steps import Step

__all__ = [
    "AsyncClient",
    "AsyncConsole",
    "AsyncForward",
    "AsyncJob",
    "AsyncProcess",
    "AsyncRollouts",
    "AsyncSandbox",
    "AsyncShell",
    "BuildFailed",
    "Changes",
    "Client",
    "Conflict",
    "Console",
    "DiskFull",
    "Entry",
    "Error",
    "FileError",
    "Forward",
    "Grade",
    "History",
    "ImageInfo",
    "InvalidRequest",
    "IsADirectory",
    "Job",
    "JobInfo",
    "LeakWarning",
    "Membership",
    "NotADirectory",
    "NotFound",
    "OutcomeUnknown",
    "Output",
    "OutputDropped",
    "PermissionDenied",
    "Process",
    "ProjectInfo",
    "Quota",
    "QuotaExceeded",
    "Report",
    "Result",
    "Rollout",
    "Rollouts",
    "Rows",
    "Sandbox",
    "SandboxEnded",
    "SandboxInfo",
    "SandboxLost",
    "Shell",
    "Status",
    "Step",
    "Unauthorized",
    "Unavailable",
    "UploadLost",
    "Vmm",
]
