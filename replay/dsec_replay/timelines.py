"""A sandbox's history as people read it: one line for each thing that happened, in order."""

import heapq
import json
import shlex
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from dsec.wording import duration, origin, short_digest, visible
from dsec_events.api.control_calls import History, RecordedEvent
from dsec_events.api.node_calls import unescape
from dsec_events.model.main_process import MainStatus
from dsec_events.model.network import Network
from dsec_events.model.steps import (
    FORKED_AT_STEP,
    FORKED_FROM,
    Action,
    AnyAction,
    Dropped,
    Ending,
    Feed,
    JoinNetwork,
    LeaveNetwork,
    Note,
    Payload,
    Recover,
    Remove,
    Rewind,
    Run,
    SetNetwork,
    Signal,
    Snapshot,
    StartMain,
    Step,
    StopMain,
    Submission,
    Unpack,
    Write,
    WriteConsole,
)
from dsec_replay.wording import cut, problem_of

_RESUMED = {"ordered": "as ordered", "call": "woken by a call", "busy": "too busy to be paused"}


class Moment(Struct, frozen=True, kw_only=True):
    """One line of a timeline: an event or a step."""

    at: float
    elapsed: float
    """Seconds since the sandbox was requested."""
    kind: str
    """The event's kind, or the step's, such as `run` or `write`."""
    detail: str
    """One line without control characters. It may hold what a library would take for markup."""
    step: int | None = None
    failed: bool = False
    """Whether the step ended with an exit code other than 0, or with an error."""
    position: tuple[int, int] | None = None
    """An event's position in the log."""


def timeline(history: History) -> list[Moment]:
    """Return a history's events and steps as one list, ordered by time.

    Events keep the order of the log and steps that of their numbers, even where the clocks of their
    writers disagree.
    """
    starts = [event.at for event in history.events] or [step.started_at for step in history.steps]
    events = (
        Moment(
            at=each.at,
            elapsed=each.at - starts[0],
            kind=each.kind,
            detail=describe_event(each),
            position=(each.sequence, each.index),
        )
        for each in history.events
    )
    steps = (
        Moment(
            at=each.started_at,
            elapsed=each.started_at - starts[0],
            kind=each.action.kind,
            detail=describe_step(each),
            step=each.step,
            failed=bool(each.result and (each.result.exit_code or each.result.problem)),
        )
        for each in history.steps
    )
    return list(heapq.merge(events, steps, key=attrgetter("at")))


def describe_action(action: AnyAction) -> str:
    """Describe a step's kind and what it did, in one line without control characters."""
    return visible(f"{action.kind} {unescape(_action(action))}")


def describe_step(step: Step) -> str:
    """Describe what a step did and how it ended, in one line without control characters."""
    action = unescape(_action(step.action))
    return visible(
        action if isinstance(step.action, Note) else f"{action} -> {_ending(step.result)}"
    )


def describe_event(event: RecordedEvent) -> str:
    """Describe an event in one line without control characters."""
    detail = _detail(event.kind, event.data)
    if not event.accepted:
        detail = f"set aside: {event.set_aside}" + (f" ({detail})" if detail else "")
    return visible(detail)


def _detail(kind: str, data: dict[str, Any]) -> str:
    """Describe an event. A kind that is newer than this release has no detail."""
    match kind:
        case "requested":
            return _request(data["spec"], data["count"])
        case "resolved":
            return f"layers {', '.join(map(short_digest, data['image']['layers']))}"
        case "admitted":
            return "within quota"
        case "delayed":
            return f"waiting: {cut(data['reason'])}"
        case "rejected":
            return problem_of(data["problem"])
        case "placed":
            return f"on {data['node']}, attempt {data['attempt']}"
        case "started" if vmm := data.get("vmm"):
            return f"on {data['node']}, in {vmm['name']} with {vmm['accelerator']}"
        case "started" if addresses := data.get("addresses"):
            joined = ", ".join(f"{address} on {name}" for name, address in addresses.items())
            return f"on {data['node']}, as {cut(joined)}"
        case "started":
            return f"on {data['node']}"
        case "refused":
            return f"by {data['node']}: {cut(data['reason'])}"
        case "failed":
            return f"on {data['node']}: {problem_of(data['problem'])}"
        case "main_changed":
            status = msgspec.convert(data["status"], MainStatus)
            why = f": {status.detail}" if status.health == "unhealthy" else ""
            return cut(f"{status}{', ready' * (status.ready and not status.health)}{why}")
        case "network_joined":
            return cut(f"as {data['address']} on {data['network']}")
        case "network_left":
            return cut(data["network"])
        case "main_failed":
            return f"{problem_of(data['problem'])}; {_usage(data['usage'])}"
        case "renewed":
            return f"to live {duration(data['lifetime'])} more"
        case "pause_requested" | "resume_requested":
            return f"reason: {cut(data['reason'])}"
        case "paused":
            shortfall = f": {cut(data['shortfall'])}" if data["shortfall"] else ""
            return f"freed {data['freed_mb']:.1f} MiB, kept {data['kept_mb']:.1f} MiB{shortfall}"
        case "resumed":
            return _RESUMED.get(data["reason"]) or cut(data["reason"])
        case "stop_requested":
            cause = f" ({problem_of(data['problem'])})" if data["problem"] else ""
            return f"reason: {cut(data['reason'])}{cause}"
        case "stopped":
            return _usage(data["usage"])
        case "lost":
            # A node that went silent reported no usage, which is not the same as none used.
            used = f"; {_usage(data['usage'])}" if any(data["usage"].values()) else ""
            return f"on {data['node']}: {cut(data['reason'])}{used}"
        case "recovering":
            return f"from the loss of {data['node']}: {cut(data['reason'])}"
        case "blocked":
            times = f", {data['count']:,} times" if data["count"] > 1 else ""
            return f"{cut(data['guard'])}: {cut(data['detail'])}{times}"
        case "graded":
            return _grade(data)
        case "noted":
            return _json(data["data"])
    return ""


def _grade(data: dict[str, Any]) -> str:
    line = f"reward {data['reward']:g}, from {data['grader']}"
    if data.get("step") is not None:
        line += f", for step {data['step']}"
    if (explanation := data.get("explanation")) is None:
        return f"{line}. {_json(data['metadata'])}" if data.get("metadata") else line
    dropped = [path for path, why in explanation.get("dropped", {}).items() if why != Dropped.CACHE]
    lists = {"Dropped": dropped, "Suspect": [*explanation.get("suspect", ())]}
    more = "".join(f" {word}: {cut(' '.join(paths))}." for word, paths in lists.items() if paths)
    return unescape(f"{line}. {explanation['reason']}{more}")


def _request(spec: dict[str, Any], count: int | None) -> str:
    labels = spec["labels"]
    source = origin(spec["image"], spec["layers"], labels)
    if FORKED_FROM in labels and FORKED_AT_STEP in labels:
        source = cut(f"a {source} at step {labels[FORKED_AT_STEP]}")
    parts = [
        source,
        spec["backend"],
        f"{spec['cpus']:g} CPU",
        f"{spec['memory_mb']} MiB",
    ]
    if member := spec.get("member"):
        parts.append(f"service {member['service']} of {member['composition']}")
        if (owner := spec.get("network_of")) and owner != member["service"]:
            parts.append(f"in the network namespace of {owner}")
    parts += [f"network {cut(name)}" for name in spec.get("networks", ())]
    parts += [cut(f"{source} at {path}") for path, source in spec.get("volumes", {}).items()]
    if spec["job"] is not None:
        parts.append(f"job {cut(spec['job'])}")
    if count is not None:
        parts.append(f"in a group of {count}")
    return ", ".join(parts)


def _action(action: Action) -> str:
    match action:
        case Run(command=command):
            return cut(command if isinstance(command, str) else shlex.join(command))
        case Write():
            return f"{cut(action.path)} ({action.content.size:,} bytes)"
        case Unpack():
            return f"{cut(action.path)} (an archive of {action.archive.size:,} bytes)"
        case Remove():
            return cut(action.path)
        case Feed(withheld=True) | WriteConsole(withheld=True):
            return "typed input that is not recorded"
        case Feed():
            closed = ", then end of input" if action.close else ""
            return f"{action.content.size:,} bytes to process {action.process}{closed}"
        case Signal():
            what = "kill" if action.signal is None else f"signal {action.signal} to"
            return f"{what} process {action.process}"
        case WriteConsole():
            return f"{action.content.size:,} bytes"
        case Snapshot(volume=str(path)):
            return f"the volume at {cut(path)}"
        case Snapshot(memory=True):
            return "all changes, and memory"
        case Snapshot(submission=Submission(paths=paths)):
            return f"changes to grade in {cut(shlex.join(paths)) or 'all but the system'}"
        case Snapshot(include=()):
            return "no files"
        case Snapshot(exclude=exclude, include=include):
            what = "changes" if include is None else f"changes to {cut(shlex.join(include))}"
            if exclude:
                return f"{what}, except {cut(shlex.join(exclude))}"
            return "all changes" if include is None else what
        case Note():
            return _json(action.data)
        case Recover(to=to, interrupted=interrupted):
            cut_short = f", nor the end of step {', '.join(map(str, interrupted))}"
            return cut(f"to step {to}. Not kept: processes{cut_short if interrupted else ''}")
        case StartMain():
            return "the main process"
        case StopMain(signal=signal, timeout=timeout):
            how = " by a kill" if timeout == 0 else f" by signal {signal}" if signal else ""
            return f"the main process{how}"
        case Rewind(to=to):
            return f"to step {to}"
        case JoinNetwork(name=name) | LeaveNetwork(name=name):
            return cut(name)
        case SetNetwork():
            return cut(_network(action.network))
    return _fields(action)


def _json(value: object) -> str:
    return cut(json.dumps(value, ensure_ascii=False))


def _fields(action: Action) -> str:
    """Describe a kind of step that has no wording of its own."""
    words = (
        f"{name}={value.size:,} bytes" if isinstance(value, Payload) else f"{name}={value}"
        for name, value in asdict(action).items()
        if value is not None
    )
    return cut(", ".join(words))


def _network(policy: Network) -> str:
    if isinstance(policy, str):
        return policy
    allowed = (
        [f"@{name}" for name in policy if policy[name]] if isinstance(policy, dict) else policy
    )
    return f"allow {', '.join(allowed)}" if allowed else "none"


def _ending(result: Ending | None) -> str:
    if result is None:
        return "no result recorded"
    outcome = result.outcome if result.exit_code is None else f"{result.outcome} {result.exit_code}"
    cause = f" ({result.problem.code}: {cut(result.problem.message)})" if result.problem else ""
    if layer := result.layer:
        size = f"{layer.entries:,} entries, {layer.size:,} bytes"
        cause = f" (layer {short_digest(layer.digest)}, {size})"
        if result.secret_files:
            cause += f", with a secret in {cut(', '.join(result.secret_files))}"
    return f"{outcome} in {duration(result.duration)}{cause}"


def _usage(usage: dict[str, float]) -> str:
    return f"used {duration(usage['cpu_seconds'])} of CPU, peak {usage['peak_memory_mb']:.1f} MiB"
