"""Tells from a sandbox's threads when its main process is through its start, or its shutdown."""

import asyncio
import os
import time
from pathlib import Path, PurePosixPath

from dsec_events.model.main_process import Command
from dsec_nodes.agent.main_process.clock import Clock
from dsec_nodes.backend import Instance

IDLE_SECONDS = 0.02
"""A program has started once all of its sandbox's threads have slept for this long."""
SCRIPT_IDLE_SECONDS = 1.2
"""The same while a shell script runs, as one that waits for something polls every second."""
IDLE_CPUS = 0.2
MIN_GAP_SECONDS = 0.004
QUIET_SECONDS = 0.25
"""It outlasts the pauses of a server that starts its workers one by one."""

_PF_FORKNOEXEC = 0x40
_SHELLS = frozenset({"sh", "ash", "bash", "dash"})


class Threads:
    """For a machine, the threads are its monitor's: they show idleness, but no scripts."""

    def __init__(self, instance: Instance, clock: Clock, command: Command) -> None:
        self._instance = instance
        self._clock = clock
        self._inline_shells = int(
            isinstance(command, str)
            or (PurePosixPath(command[0]).name in _SHELLS and "-c" in command[1:3])
        )

    async def wait_until_idle(self, limit: float, *, outwait_scripts: bool) -> None:
        """Wait until the sandbox is idle, or for `limit` seconds of its own time."""
        began, end = time.monotonic(), self._clock.now() + limit
        idle_since, read_at, used = None, began, self._instance.usage().cpu_seconds
        while self._clock.now() < end:
            # A reading that may complete the idle time is taken as soon as it can.
            lacking = IDLE_SECONDS - (time.monotonic() - (idle_since or read_at))
            gap = min(MIN_GAP_SECONDS, lacking) if lacking > 0 else MIN_GAP_SECONDS
            await self._clock.sleep(max((read_at - began) / 20, gap))
            asleep = await asyncio.to_thread(_all_asleep, self._instance.threads())
            now, total = time.monotonic(), self._instance.usage().cpu_seconds
            computed = total - used > IDLE_CPUS * (now - read_at)
            read_at, used = now, total
            if not asleep:
                idle_since = None
            elif computed or idle_since is None:
                idle_since = now
            elif now - idle_since >= IDLE_SECONDS:
                is_patient = outwait_scripts and now - idle_since < SCRIPT_IDLE_SECONDS
                if not (is_patient and await self.runs_script()):
                    return

    async def stay_quiet(self) -> bool:
        """Whether they use next to no CPU for a moment, and are asleep at its end."""
        used = self._instance.usage().cpu_seconds
        await self._clock.sleep(QUIET_SECONDS)
        threads = self._instance.threads()
        if self._instance.usage().cpu_seconds - used > IDLE_CPUS * QUIET_SECONDS:
            return False
        return not threads or await asyncio.to_thread(_all_asleep, threads)

    async def runs_script(self) -> bool:
        """Whether a shell script runs, such as an entrypoint that has yet to exec its program."""
        threads = self._instance.threads()
        return await asyncio.to_thread(sum, map(_is_shell, threads)) > self._inline_shells

    def has_processes(self) -> bool:
        return bool(self._instance.threads())

    def any_has_executed(self) -> bool:
        """Whether any runs a program of its own, and is no longer a copy of the init."""
        return any(not int(_stat(each)[6]) & _PF_FORKNOEXEC for each in self._instance.threads())

    async def groups_with_leaders(self) -> set[str]:
        return await asyncio.to_thread(_groups, threads := self._instance.threads()) & {*threads}

    async def wait_for_followers(self, groups: set[str], seconds: float) -> None:
        """Wait for those process groups to end whose leaders have.

        A shell dies of a stop signal at once, while the server that it started shuts down.
        """
        began = time.monotonic()
        while (waited := time.monotonic() - began) < seconds:
            threads = self._instance.threads()
            if not (groups - {*threads}) & await asyncio.to_thread(_groups, threads):
                return
            await asyncio.sleep(max(waited / 20, MIN_GAP_SECONDS))


def _stat(thread: str) -> list[str]:
    """The fields of proc_pid_stat(5) from the state on. One that has just ended was running."""
    try:
        return Path(f"/proc/{thread}/stat").read_text("latin-1").rpartition(") ")[2].split()[:7]
    except OSError:
        return ["R", *[""] * 5, str(_PF_FORKNOEXEC)]


def _all_asleep(threads: list[str]) -> bool:
    """Whether none runs, or waits for a CPU or a disk. With none, the process has yet to start."""
    return bool(threads) and not any(_stat(each)[0] in "RD" for each in threads)


def _groups(threads: list[str]) -> set[str]:
    return {_stat(each)[2] for each in threads}


def _is_shell(thread: str) -> bool:
    try:
        name = Path(f"/proc/{thread}/comm").read_text(errors="replace").rstrip()
        program = PurePosixPath(os.readlink(f"/proc/{thread}/exe")).name
    except OSError:
        return False
    return program in _SHELLS or name in _SHELLS or name.endswith(".sh")
