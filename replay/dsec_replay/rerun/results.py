"""A step's result in one form for the recording and the replay, and how two differ. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from dsec.wording import visible
from dsec_events.api.node_calls import unescape
from dsec_events.model.errors import BY_CODE, Error, FileError
from dsec_events.model.steps import Ending, Run, Step
from dsec_replay.rerun.diffs import diff
from dsec_replay.rerun.noise import Noise

NOISE_BYTES = 64
"""No built-in kind of noise is longer."""


class Difference(Struct, frozen=True, kw_only=True):
    """A step whose replay gave another result. Its text has no control characters but newlines."""

    step: int
    action: str
    """What the step did, in one line."""
    diffs: dict[str, str]
    """For each part that differs (`result`, `stdout`, `stderr`, `file PATH`, `files`,
    `changes to PATH`): a diff."""
    service: str | None = None
    """In a composition: whose step it is."""
    paths: list[str] = []
    """With savepoints: the files that it left otherwise than the recorded step did."""

    def __str__(self) -> str:
        parts = (f"--- recorded {part}\n+++ replayed {part}\n{d}" for part, d in self.diffs.items())
        whose = f" of {self.service}" if self.service else ""
        return "\n".join([f"step {self.step}{whose} differs: {self.action}", *parts])


@dataclass(frozen=True, slots=True)
class Stream:
    """Output, which has a `tail` if `max_output` dropped its middle."""

    head: bytes = b""
    dropped: int = 0
    tail: bytes = b""


@dataclass(frozen=True, slots=True)
class Observed:
    """A step's result as it is compared: a summary, and each stream or file by name."""

    summary: str
    streams: Mapping[str, Stream] = field(default_factory=dict)


def is_caused_by_workload(step: Step, ending: Ending) -> bool:
    """Whether the workload caused this result. If the platform did, nothing can be compared."""
    if (problem := ending.problem) is None:
        return True
    if problem.code == "conflict":  # the shell was busy
        return isinstance(step.action, Run) and step.action.shell is not None
    if problem.code == "not_found":
        return problem.reason is not None  # an errno's name
    return issubclass(BY_CODE.get(problem.code, Error), FileError)


def summarize(ending: Ending, noise: Noise) -> str:
    """Describe how a step ended. Error messages are left out, as they name the sandbox."""
    if (problem := ending.problem) is not None:
        return f"failed: {problem.code}" + (f" ({problem.reason})" if problem.reason else "")
    lines = [ending.outcome if ending.exit_code is None else f"{ending.outcome} {ending.exit_code}"]
    if not noise.hides_output:
        lines += [f"no file {unescape(path)!r}: {why}" for path, why in ending.missing.items()]
        if ending.layer is not None:  # its digest covers the files' times
            lines.append(f"{ending.layer.entries:,} changed files and folders")
    return "\n".join(lines)


def compare(recorded: Observed, replayed: Observed, noise: Noise) -> dict[str, str]:
    found = {"result": diff(*(f"{each.summary}\n".encode() for each in (recorded, replayed)))}
    for name in recorded.streams:
        if name in replayed.streams:  # else the summary says why not
            found[visible(name)] = diff(
                *_comparable(recorded.streams[name], replayed.streams[name], noise)
            )
    return {name: "\n".join(lines) for name, lines in found.items() if lines}


def _comparable(old: Stream, new: Stream, noise: Noise) -> tuple[bytes, bytes]:
    if old == new:
        return b"", b""
    one, other = (Stream(noise.hide(s.head), s.dropped, noise.hide(s.tail)) for s in (old, new))
    if old.dropped and new.dropped and (one, other) != (old, new):
        # Noise of another length moves the cut, so only what both have kept can count.
        head, tail = _shared(one.head, other.head), _shared(one.tail[::-1], other.tail[::-1])
        first, second = (
            b"\n[... dropped ...]\n".join([each.head[:head], each.tail[len(each.tail) - tail :]])
            for each in (one, other)
        )
        return first, second
    return _joined(one), _joined(other)


def _shared(one: bytes, other: bytes) -> int:
    """Return how many leading bytes are clear of both cuts, which may split a piece of noise."""
    size = min(len(one), len(other))
    whole_lines = min(one.rfind(b"\n", 0, size), other.rfind(b"\n", 0, size))
    return max(whole_lines, size - NOISE_BYTES, 0)


def _joined(stream: Stream) -> bytes:
    gap = f"\n[... {stream.dropped:,} bytes dropped ...]\n".encode() if stream.dropped else b""
    return stream.head + gap + stream.tail
