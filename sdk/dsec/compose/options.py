"""What `client.compose` takes and `client.prepare_compose` returns. It is quick to import."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from dsec.creation import Policy

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Sequence[AnyPath]


class ReadingOptions(TypedDict, total=False):
    profiles: Sequence[str]
    env: Mapping[str, str]
    env_files: Paths
    project_directory: AnyPath | None


class ServiceOptions(TypedDict, total=False):
    """As for `create`, for every service. The limits are for the services that set none."""

    job: str | None
    labels: Mapping[str, str]
    network: Policy
    secrets: Mapping[str, str]
    cpus: float
    memory_mb: int
    disk_mb: int
    pids: int
    qos: str
    retention: float | None
    idle_timeout: float | None
    lifetime: float | None
    start_timeout: float
    savepoints: bool


class ComposeOptions(ReadingOptions, ServiceOptions, total=False):
    allow_paths: Paths
    build_network: Policy
    progress: Callable[[str], None]


@dataclass
class CompositionPlan:
    """The arguments of `create_composition`. Change them freely before you make that call."""

    services: dict[str, dict[str, Any]]
    volumes: dict[str, dict[str, Any]]
