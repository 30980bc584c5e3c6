"""A sandbox's main process: what a spec and its image ask for, and the status that nodes report."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct
from msgspec.structs import asdict, replace

from dsec_events.model.spec import GRADES, Count, Healthcheck, Id, Image, Spec, Time

MAIN = "main"
"""The id of the step of its first run. The next runs are `main-2`, `main-3` and so on."""
FIELDS = (
    "command",
    "entrypoint",
    "healthcheck",
    "restart",
    "stop_signal",
    "stop_timeout",
    "tty",
    "tty_size",
    "stdin_open",
    "manual_start",
    "max_log_bytes",
)
"""The fields of a `Spec` that describe it."""
FAILED = "main_process"
"""The `reason` of the `InvalidRequest` for one that failed at its start."""
TIMED_OUT = "start_timeout"
"""The same for one that was not ready in time."""
NOT_RUNNING = "main_not_running"
"""The `reason` of the `Conflict` for a command that, with `manual_start`, needs it to run."""
MAX_RESTARTS = 1000
MAX_BACKOFF_SECONDS = 60.0
MAX_DETAIL = 1000
STOP_SECONDS = 10.0

_RUN_ID = re.compile(rf"{MAIN}(?:-([2-9]|[1-9][0-9]{{1,3}}))?")
_SIGNAL_NAMES = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS
""".split()  # noqa: SIM905
_SIGNALS = {
    **{name: number for number, name in enumerate(_SIGNAL_NAMES, start=1)},
    "IOT": 6,
    "CLD": 17,
    "POLL": 29,
    "RTMIN": 34,
    "RTMAX": 64,
    **{f"RTMIN+{n}": 34 + n for n in range(1, 16)},
    **{f"RTMAX-{n}": 64 - n for n in range(1, 15)},
    **{str(number): number for number in range(1, 65)},
}
"""Linux's signals, which a client's own system may not have."""

Command = str | tuple[str, ...]
_WAITS_FOR_GOOD = re.compile(
    r"(([\w/]*/)?(ba)?sh -c )?(exec )?([\w/]*/)?"
    r"(sleep (inf\w*|\d{3,}[smhd]?|\d+[hd])|tail -[fF] /dev/null)"
)


class MainRun(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One run of a main process that has `manual_start`."""

    id: Id
    """Its step's id, for `Sandbox.process`."""
    number: Annotated[int, Meta(ge=1, le=MAX_RESTARTS + 1)]
    retries: Annotated[int, Meta(ge=0, le=MAX_RESTARTS)] = 0
    """How often the restart policy has chosen to start it since a client last did."""
    started_at: Time
    ended_at: Time | None = None
    outcome: Id | None = None
    """As in a `Result`, or `not_started` if its program, user or directory was wrong."""


class MainStatus(Struct, frozen=True, kw_only=True, gc=False):
    """The state of a sandbox's main process, as its node last reported it."""

    state: Id
    """`waiting`, `created` (with `manual_start`), `running`, `restarting` or `exited`."""
    ready: bool = False
    """Whether it has come through its start. This stays true whatever happens later."""
    health: Id | None = None
    """`starting`, `healthy` or `unhealthy`, while it has a check."""
    restarts: Annotated[int, Meta(ge=0, le=MAX_RESTARTS)] = 0
    exit_code: Count | None = None
    """That of the last run that ended."""
    detail: Annotated[str, Meta(max_length=MAX_DETAIL)] = ""
    """What it is waiting for, why it is unhealthy, or why it could not be run."""
    run: MainRun | None = None
    """With `manual_start`: its latest run, if it has had one."""

    def __str__(self) -> str:
        if self.state == "waiting":
            return self.detail or self.state
        exited = self.state != "running" and self.exit_code is not None
        notes = [f"code {self.exit_code}"] * exited + [str(self.health)] * bool(self.health)
        return f"{self.state} ({', '.join(notes)})" if notes else self.state


NOT_STARTED = MainStatus(state="waiting")


def run_id(restarts: int) -> str:
    """The id of the step that runs the main process after so many restarts."""
    return f"{MAIN}-{restarts + 1}" if restarts else MAIN


def restarts_before(id: str) -> int | None:
    """The inverse of `run_id`. `None` for any other id."""
    return int(match[1] or 1) - 1 if (match := _RUN_ID.fullmatch(id)) else None


def end_reason_of(reason: str | None) -> str:
    """The `end_reason` of a sandbox whose main process failed, from its problem's `reason`."""
    return TIMED_OUT if reason == TIMED_OUT else "failed"


def signal_number(signal: str | int) -> int:
    """Read a signal's name or number, or raise a `ValueError`."""
    if (number := _SIGNALS.get(str(signal).upper().removeprefix("SIG"))) is None:
        raise ValueError(f"there is no signal {signal!r}; use a name such as SIGINT, or 1 to 64")
    return number


def only_waits(command: Command) -> bool:
    """Whether a command does nothing but keep a container running."""
    line = command if isinstance(command, str) else " ".join(command)
    return _WAITS_FOR_GOOD.fullmatch(line) is not None


def command_of(spec: Spec, image: Image) -> Command:
    """What the main process runs, by Docker's rules. It is empty if there is none."""
    command: Command = spec.command or ()
    if spec.entrypoint is True:
        entrypoint, command = image.entrypoint, command or image.cmd
    else:
        entrypoint = spec.entrypoint or ()
    if entrypoint and isinstance(command, str):
        command = ("/bin/sh", "-c", command)
    return (*entrypoint, *command) if entrypoint else command


def healthcheck_of(spec: Spec, image: Image) -> Healthcheck | None:
    """The health check in force. The image's fills in what the spec's leaves out."""
    if spec.healthcheck is UNSET and spec.entrypoint in (UNSET, False):
        return None
    given = asdict(spec.healthcheck or Healthcheck())
    check = replace(image.healthcheck or Healthcheck(), **{k: v for k, v in given.items() if v})
    return check if check.test[1:] and check.test[0] != "NONE" else None


def has_completed(spec: Spec, members: Iterable[Spec], code: int | None, *, reached: bool) -> bool:
    """Whether the main process of one of the `members` is done for good, as a migration is.

    A server too exits with the `code` 0, if it was `reached` and told to stop.
    """
    assert spec.member
    service = spec.member.service
    conditions = {each.member.depends_on.get(service) for each in members if each.member}
    is_server = (
        allowed_restarts(spec, failed=False)
        or "healthy" in conditions
        or (reached and "completed" not in conditions)
    )
    return spec.member.completed or (code == 0 and not is_server)


def allowed_restarts(spec: Spec, *, failed: bool) -> int:
    """How often the restart policy starts it again, after such exits."""
    policy, _, limit = (spec.restart or "no").partition(":")
    if policy == "no" or (policy == "on-failure" and not failed):
        return 0
    return min(int(limit or 0) or MAX_RESTARTS, MAX_RESTARTS)


def map_words(spec: Spec, change: Callable[[str], str]) -> Spec:
    """Apply `change` to each word of the commands in a spec, to mask secrets or to restore them."""
    changed: dict[str, Any] = {}
    for name in ("command", "entrypoint"):
        if isinstance(value := getattr(spec, name), str | tuple):
            changed[name] = change(value) if isinstance(value, str) else tuple(map(change, value))
    if check := spec.healthcheck:
        changed["healthcheck"] = replace(
            check, test=(*check.test[:1], *map(change, check.test[1:]))
        )
    return replace(spec, **changed)


def validate_main(spec: Spec) -> None:
    """Raise a `ValueError` for a main process or `ulimits` that no image could have."""
    given = [name for name in (*FIELDS, "ulimits") if getattr(spec, name) is not UNSET]
    if not given:
        return
    if spec.backend == "function":
        raise ValueError(f"a function keeps no process, so it has no `{given[0]}`; use a container")
    if given[0] != "ulimits" and not spec.command and spec.entrypoint in (UNSET, False):
        raise ValueError(f"`{given[0]}` needs a main process: give `command`, or `entrypoint=True`")
    if spec.manual_start:
        for name in ("member", "savepoints", "recover"):
            if getattr(spec, name):
                raise ValueError(f"`manual_start` cannot go with `{name}`")
    if spec.stop_signal is not UNSET:
        signal_number(spec.stop_signal)
    if test := spec.healthcheck and spec.healthcheck.test:
        if test[0] != "NONE" and not (test[0] in ("CMD", "CMD-SHELL") and test[1:]):
            raise ValueError("a health check's `test` is NONE, or CMD or CMD-SHELL and a command")
        if any("\0" in word for word in test):
            raise ValueError("a health check's `test` cannot hold a NUL")
    for name, (soft, hard) in (spec.ulimits or {}).items():
        if hard >= 0 and not 0 <= soft <= hard:
            raise ValueError(f"the soft limit of `{name}` is above its hard limit of {hard}")


def start_timeouts(spec: Spec) -> int:
    """How many times its `start_timeout` a main process may take while others hold the CPUs.

    A grader gets more, or an agent whose services spin would get an error in place of its reward.
    """
    return 20 if GRADES in spec.labels else 1
