"""Sandboxes for training and evaluating LLM agents.

with dsec.Client() as client, client.create("python") as sandbox:
    print(sandbox.run("python3 -V").text)
"""

from dsec.client import AsyncClient, Client
from dsec.sandbox import AsyncSandbox, Sandbox
from dsec_events.errors import (
    Conflict,
    Error,
    InvalidRequest,
    NotFound,
    QuotaExceeded,
    SandboxEnded,
    SandboxLost,
    Unavailable,
)
from dsec_events.requests import History, ImageInfo, SandboxInfo, Status

__all__ = [
    "AsyncClient",
    "AsyncSandbox",
    "Client",
    "Conflict",
    "Error",
    "History",
    "ImageInfo",
    "InvalidRequest",
    "NotFound",
    "QuotaExceeded",
    "Sandbox",
    "SandboxEnded",
    "SandboxInfo",
    "SandboxLost",
    "Status",
    "Unavailable",
]
