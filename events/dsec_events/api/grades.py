"""The calls that grade a sandbox and record its reward."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from dsec_events.api.control_calls import Call, Offset
from dsec_events.api.node_calls import FilePath, Patterns, Text
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.events import Explanation
from dsec_events.model.spec import MAX_LAYERS, Id, ImageName, Seconds, StepId

TIMEOUT_SECONDS = 600.0
MAX_FILE_BYTES = 1 << 30
MAX_REQUIRED_TESTS = 100_000
MAX_REWARD_CALL_BYTES = 7 << 20
"""Fits the largest grade: its tests, and lists of paths in which each byte is escaped."""


class GradeRequest(Call, frozen=True, kw_only=True):
    """`dsec.sandbox.grade`: answered with a `Grade`, once its reward is in the log."""

    id: Id
    command: Text | Annotated[tuple[Text, ...], Meta(min_length=1)]
    layers: Annotated[tuple[ImageName, ...], Meta(max_length=MAX_LAYERS)] = ()
    paths: Patterns | None = None
    sealed: Patterns | None = None
    tests: Annotated[tuple[str, ...], Meta(max_length=MAX_REQUIRED_TESTS)] | None = None
    report: FilePath | Literal[False] | None = None
    reward_file: FilePath | None = None
    fallback: float = 0.0
    timeout: Seconds = TIMEOUT_SECONDS
    cpu_timeout: Seconds | None = None
    cwd: FilePath | None = None
    max_bytes: Offset = MAX_FILE_BYTES
    live: bool | None = None
    """Whether the tests use a composition's own services. By default, if a copy would differ."""
    name: Id = "grade"
    at: Annotated[int, Meta(ge=0, le=1 << 53)] | None = None
    """Grade the savepoint of this step, or of the start for 0. The reward is then for that step."""
    options: dict[str, Any] = field(default_factory=dict)
    """Other arguments of `dsec.sandbox.create`, for the grader."""
    call: StepId | None = None
    """An idempotency key: every retry with the same one gives the same grade."""


class Reward(Call, frozen=True, kw_only=True):
    """`dsec.sandbox.reward`: log what a grader gave a sandbox.

    Answered with `SandboxInfo` or, if the cluster has forgotten the sandbox, with `{}`.
    """

    id: Id
    grader: Id
    reward: float
    outcome: Id = "scored"
    name: Id | None = None
    explanation: Explanation | None = None
    metadata: dict[str, Any] | None = None
    masked: bool = False
    """`metadata` holds none of the sandbox's secrets. Else its text is withheld, if it has any."""
    serial: Offset | None = None
    """From the sandbox's history. It is needed once the sandbox has been forgotten."""
    step: Annotated[int, Meta(ge=0, le=1 << 53)] | None = None
    """Given, the reward is for that step, such as one function call, and not for the sandbox."""


def check_reward_size(size: int) -> None:
    if size > MAX_REWARD_CALL_BYTES:
        raise InvalidRequest(
            f"a reward may have {MAX_REWARD_CALL_BYTES:,} bytes with its metadata, and this has "
            f"{size:,}"
        )
