"""Sandboxes for training and evaluating LLM agents.

with dsec.Client() as client, client.create("python") as sandbox:
    print(sandbox.run("python3 -V").text)

The names in `__all__` are public, and so are the adapters in `dsec.harnesses`. The package's other
modules may change in any release.
"""

from dsec import actions
from dsec.client import AsyncClient, Client
from dsec.compose.options import CompositionPlan
from dsec.composition import AsyncComposition, Composition
from dsec.console import AsyncConsole, Console
from dsec.forward import AsyncForward, Forward
from dsec.grading import Grade
from dsec.images.build.failures import BuildFailed
from dsec.images.layers import LeakWarning
from dsec.jobs import AsyncJob, Job
from dsec.output import Output, TimedOutput
from dsec.port_connection import AsyncPortConnection, PortConnection
from dsec.process import AsyncProcess, OutputDropped, Process
from dsec.report import Report
from dsec.result import Result
from dsec.rollouts import AsyncRollouts, Rollouts
from dsec.rows import Rows
from dsec.sandbox import AsyncSandbox, Sandbox
from dsec.shell import AsyncShell, Shell
from dsec.snapshots import Changes
from dsec.tasks import TaskCheck, Trial
from dsec.watch import AsyncWatch, Watch
from dsec.worker import Rollout
from dsec_events.api.compositions import CompositionInfo
from dsec_events.api.control_calls import (
    History,
    ImageInfo,
    LayerInfo,
    NodeStatus,
    RecordedEvent,
    SandboxInfo,
    Status,
)
from dsec_events.api.follow import JobUpdate
from dsec_events.api.jobs import JobInfo
from dsec_events.api.networks import NetworkInfo
from dsec_events.api.node_calls import Entry, FileEvent, SandboxStats
from dsec_events.api.nodes import NodeInfo
from dsec_events.api.projects import CredentialInfo, ProjectInfo
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.api.volumes import VolumeInfo
from dsec_events.model.errors import (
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
    Problem,
    QuotaExceeded,
    SandboxEnded,
    SandboxLost,
    Unauthorized,
    Unavailable,
    UploadLost,
)
from dsec_events.model.main_process import MainRun, MainStatus
from dsec_events.model.private_networks import Attachment
from dsec_events.model.spec import (
    Baseline,
    Capacity,
    Healthcheck,
    Image,
    ImageSettings,
    Membership,
    Origin,
    OwnVolume,
    Quota,
    Spec,
    Vmm,
)
from dsec_events.model.steps import (
    Ending,
    Packed,
    Payload,
    SnapshotGroup,
    Step,
    Submission,
    Submitted,
    VolumeSubmission,
    VolumeUse,
)
from dsec_events.model.volumes import Directory, Mount, Tmpfs

__all__ = [
    "AsyncClient",
    "AsyncComposition",
    "AsyncConsole",
    "AsyncForward",
    "AsyncJob",
    "AsyncPortConnection",
    "AsyncProcess",
    "AsyncRollouts",
    "AsyncSandbox",
    "AsyncShell",
    "AsyncWatch",
    "Attachment",
    "Baseline",
    "BuildFailed",
    "Capacity",
    "Changes",
    "Client",
    "Composition",
    "CompositionInfo",
    "CompositionPlan",
    "Conflict",
    "Console",
    "CredentialInfo",
    "Directory",
    "DiskFull",
    "Ending",
    "Entry",
    "Error",
    "FileDiff",
    "FileError",
    "FileEvent",
    "Forward",
    "Grade",
    "Healthcheck",
    "History",
    "Image",
    "ImageInfo",
    "ImageSettings",
    "InvalidRequest",
    "IsADirectory",
    "Job",
    "JobInfo",
    "JobUpdate",
    "LayerInfo",
    "LeakWarning",
    "MainRun",
    "MainStatus",
    "Membership",
    "Mount",
    "NetworkInfo",
    "NodeInfo",
    "NodeStatus",
    "NotADirectory",
    "NotFound",
    "Origin",
    "OutcomeUnknown",
    "Output",
    "OutputDropped",
    "OwnVolume",
    "Packed",
    "Payload",
    "PermissionDenied",
    "PortConnection",
    "Problem",
    "Process",
    "ProjectInfo",
    "Quota",
    "QuotaExceeded",
    "RecordedEvent",
    "Report",
    "Result",
    "Rollout",
    "Rollouts",
    "Rows",
    "Sandbox",
    "SandboxEnded",
    "SandboxInfo",
    "SandboxLost",
    "SandboxStats",
    "Shell",
    "SnapshotGroup",
    "Spec",
    "Status",
    "Step",
    "Submission",
    "Submitted",
    "TaskCheck",
    "TimedOutput",
    "Tmpfs",
    "Trial",
    "Unauthorized",
    "Unavailable",
    "UploadLost",
    "Vmm",
    "VolumeInfo",
    "VolumeSubmission",
    "VolumeUse",
    "Watch",
    "actions",
]
