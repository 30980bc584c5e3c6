"""Starts and stops a host's cluster, whatever state the last attempt left it in."""

import asyncio
import logging
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import uvloop
from msgspec.structs import replace

from dsec._transport.discovery import with_sudo
from dsec_cluster import backup, logformat, restoring, scope, systemd
from dsec_cluster.config import Config, resolve
from dsec_cluster.flags import Overrides, apply
from dsec_cluster.home import Home
from dsec_cluster.pidfile import PidFile
from dsec_cluster.shutdown import STOP_SECONDS, end_orphans, purge
from dsec_cluster.supervisor import KEEP_SIGNAL, START_SECONDS, Supervisor
from dsec_events.model.errors import Conflict, Error, Unavailable
from dsec_events.telemetry.failures import describe

logger = logging.getLogger(__name__)

_LOCK = "supervisor"
_SERVING = "serving"
_HANDOVER_SECONDS = 30.0
_MAX_DOWN_SECONDS = START_SECONDS + 2 * STOP_SECONDS


def require_root() -> None:
    if os.geteuid() != 0:
        raise Unavailable(f"this command needs root. Type: {with_sudo(*sys.argv[1:])}")


def up(
    home: Home,
    overrides: Overrides,
    on_ready: Callable[[], None],
    *,
    detach: bool,
    separate: bool,
    log_format: str | None = None,
) -> bool:
    """Start the cluster, and call `on_ready` once it serves. False if it was already running."""
    notifier = systemd.Notifier()

    def notify_ready() -> None:
        notifier.ready()
        on_ready()

    home.make()
    for _ in _polling(_MAX_DOWN_SECONDS, f"another `dsec up` or `down` holds {home.root}"):
        with home.lock(_LOCK) as held:
            if held:
                config = apply(home, overrides)
                scope.enter(home.root)
                supervisor = Supervisor(home, config, separate=separate)
                if detach:
                    _detach(home, config, supervisor)
                    on_ready()
                else:
                    logformat.start("supervisor", config, log_format)
                    uvloop.run(supervisor.run(notify_ready))
                return True
        if (pidfile := PidFile.read(home)) and pidfile.serving and pidfile.supervisor.alive:
            break
    return False


def down(home: Home, *, keep_sandboxes: bool = False) -> bool:
    """End the processes and, unless they are kept, the sandboxes. False if nothing was running."""
    if not home.run.is_dir():
        return False
    was_running = False
    for _ in _polling(_MAX_DOWN_SECONDS, f"another `dsec up` or `down` holds {home.root}"):
        with home.lock(_LOCK) as held:
            if held:
                if (pidfile := PidFile.read(home)) and keep_sandboxes:
                    was_running |= any(process.alive for process in pidfile.processes)
                    uvloop.run(end_orphans(home))
                    home.url.unlink(missing_ok=True)
                elif pidfile:
                    was_running = True
                    uvloop.run(_shut_down_abandoned(home))
                break
        if (pidfile := PidFile.read(home)) and pidfile.supervisor.alive:
            was_running = True
            stop_signal = KEEP_SIGNAL if keep_sandboxes else signal.SIGTERM
            uvloop.run(pidfile.supervisor.end(_MAX_DOWN_SECONDS, stop_signal))
    return was_running


def restore(
    home: Home, folder: Path, say: Callable[[str], None], *, revoke: bool
) -> backup.Manifest:
    manifest = backup.read(folder)
    home.make()
    with home.lock(_LOCK) as held:
        if not held:
            raise Conflict(f"a cluster is running in {home.root}. Restore into an empty home.")
        config = restoring.prepare(home, folder)
        asyncio.run(restoring.run(home, config, folder, manifest, say, revoke))
    return manifest


def rotate(home: Home) -> None:
    """Give the default project a new password, and wait until the server rejects the old one."""
    pidfile = PidFile.read(home) if home.run.is_dir() else None
    if not (pidfile and pidfile.serving and pidfile.supervisor.alive):
        raise Unavailable(f"the cluster in {home.root} is not running. Run `dsec up`.")
    if home.read_secrets().node_password:
        raise Unavailable("a node has no project's password. Run this on a control host.")
    home.set_root_password(secrets.token_hex())
    config = home.load()
    for _ in _polling(_HANDOVER_SECONDS, "the server did not accept the new password"):
        if home.url.read_text().strip() == config.project_url:
            return


async def _shut_down_abandoned(home: Home) -> None:
    """Shut down for a dead supervisor: restart its cluster, so that the log records the stops."""
    try:
        last = home.load()
        # Its saved `sync` may be only an earlier release's default.
        settings = replace(last.settings, bus=replace(last.settings.bus, sync=True))
        supervisor = Supervisor(home, resolve(settings, last.secrets))
        await supervisor.run(supervisor.stop)
    except* Error as errors:
        logger.warning("dsec: ending the sandboxes without the log: %s", describe(errors))
        await end_orphans(home)
        home.url.unlink(missing_ok=True)
        await purge(home)


@contextmanager
def taking_over(home: Home, roles: Sequence[str]) -> Iterator[None]:
    """Take these roles from the supervisor for as long as the block runs."""
    with ExitStack() as locks:
        for role in roles:
            locks.enter_context(home.lock(role, shared=True))
        for _ in _polling(_HANDOVER_SECONDS, "the supervisor did not give the roles up"):
            pidfile = PidFile.read(home)
            if pidfile is None or not any(process.alive for process in pidfile.processes):
                raise Unavailable(f"the cluster in {home.root} is not running. Run `dsec up`.")
            if not any(p.alive and set(p.serves) & set(roles) for p in pidfile.processes):
                break
        yield


def _polling(seconds: float, message: str) -> Iterator[None]:
    """Yield every 20 ms, and raise `Unavailable` with this message once the time is up."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(0.02)
    raise Unavailable(f"{message}, for {seconds:g} s. Try `dsec status`.")


def _detach(home: Home, config: Config, supervisor: Supervisor) -> None:
    """Run the supervisor in a fork, which inherits the lock, and wait until it serves or fails."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(reading)
        _run_detached(home, config, supervisor, writing)
    os.close(writing)
    try:
        with open(reading, errors="replace") as pipe:
            status = pipe.readline().strip()
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
        raise
    if status != _SERVING:
        os.waitpid(pid, 0)
        raise Unavailable(status or f"the supervisor died (see {home.log('supervisor')})")


def _run_detached(home: Home, config: Config, supervisor: Supervisor, to_parent: int) -> NoReturn:
    def report(status: str) -> None:
        try:
            os.write(to_parent, f"{status}\n".encode(errors="replace"))
        except BrokenPipeError:
            logger.debug("`dsec up` is no longer waiting")

    try:
        os.setsid()
        os.chdir("/")
        with open(os.devnull) as nothing, home.log("supervisor").open("a") as log:
            for source, target in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), target)
        _close_inherited_files()
        logformat.start("supervisor", config, "json")
        uvloop.run(supervisor.run(lambda: report(_SERVING)))
    except (Exception, asyncio.CancelledError) as error:
        logger.exception("the supervisor failed")
        report(describe(error))
    finally:
        os._exit(0)  # never back into the parent's code


def _close_inherited_files() -> None:
    """Close inherited descriptors, as our caller may wait on a pipe. Ours are not inheritable."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own, which is closed by now
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
