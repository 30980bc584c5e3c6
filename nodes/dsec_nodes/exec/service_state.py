"""Finds what a container's processes have open, from the host's /proc."""

import asyncio
import hashlib
import math
import os
import re
import socket
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from dsec_events.api.grading_calls import Reads, ServiceState
from dsec_events.api.node_calls import VOID, escape
from dsec_events.model.errors import Unavailable
from dsec_events.model.main_process import only_waits
from dsec_layers.submission import names
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.file_watch import change_times

MAX_PROCESSES = 256
MAX_FILES = 1024
"""For each process. A server opens its ports early, so they are among its first files."""
MAX_FOLDERS = 64
MAX_CONNECTIONS = 4096
_FIRST_EPHEMERAL_PORT = 32768
_ESTABLISHED, _LISTEN = "01", "0A"
_TCP_TABLES = ("tcp", "tcp6")
_SLEEP = re.compile(r"(?:\S*/)?sleep ([\w.]+)")
_SHELL = re.compile(r"(\S*/)?(ba|da|a)?sh( |$)")
_IPV4 = re.compile(r"(?:0{16}FFFF0000)?(\w{8})")
"""In `/proc/net`, by itself or mapped into IPv6."""


async def main_ports(context: SessionContext) -> tuple[int, ...] | None:
    """Return its ports, apart from those that the kernel chose. None unless it runs, or will."""
    status = context.journal.main_status()
    if status is None or status.state == "exited" or context.spec.backend != "container":
        return None
    if status.state != "running":
        return ()
    threads = context.instance.threads()
    return await asyncio.to_thread(lambda: _ports(_processes(threads, has_main=True)[0]))


def main_activity(threads: list[str]) -> str:
    """A digest that changes once the main process, or any that it started, does more than wait.

    It is of their ids, their page faults and those of their ended children, and their writes.
    It blocks.
    """
    counters = []
    for pid in _processes(threads, has_main=True)[0]:
        with suppress(OSError):
            faults = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[7:11]
            io = Path(f"/proc/{pid}/io").read_bytes().splitlines()
            counters.append((pid, faults, [line for line in io if line.startswith(b"w")]))
    return hashlib.sha256(repr(counters).encode()).hexdigest()[:16]


async def service_state(context: SessionContext, paths: tuple[str, ...]) -> ServiceState:
    if context.spec.backend != "container":
        return ServiceState()
    status, threads = context.journal.main_status(), context.instance.threads()
    has_main = status is not None and status.state == "running"
    has_run = not all(map(context.is_main, context.journal.commands_before(math.inf)))

    def observe() -> ServiceState:
        main, others = _processes(threads, has_main=has_main)
        servers, written = _servers(main), _written_files(main)
        files = (file for pid in main for link, file in _files(pid) if int(link.name) > 2)
        programs = [each for each in _commands(main) if each and not _SHELL.match(each)]
        called, called_by, connected_to = _peers(main[0]) if main else ((), (), {})
        return ServiceState(
            is_serving=bool(servers),
            serving_since=max(
                (_wall_time(ticks) for ticks, _, _ in _described(servers)), default=0
            ),
            has_sockets=any(file.startswith("socket:") for file in files),
            is_idle=bool(programs) and all(map(only_waits, programs)),
            sleeps=tuple(each[1] for each in map(_SLEEP.fullmatch, programs) if each),
            called=called,
            called_by=called_by,
            connected_to=connected_to,
            is_postgresql=bool(servers) and all(map(_is_postgresql, servers)),
            was_reached=status is not None and (has_run or _was_called(context, main)),
            has_commands=bool(others),
            restarts=status.restarts + (status.state == "restarting") if status else 0,
            is_replaced=bool(_ports(others) or (has_run and status and status.restarts)),
            written_folders=tuple(sorted({*map(os.path.dirname, written)})[:MAX_FOLDERS]),
            changed_at=change_times(context.instance, paths) if paths else {},
        )

    return await asyncio.to_thread(observe)


async def start_reads(context: SessionContext) -> Reads:
    is_quiet = context.main is not None and await context.main.stays_quiet()
    threads = context.instance.threads()
    written = await asyncio.to_thread(
        lambda: {*_written_files(_processes(threads, has_main=True)[0])}
    )
    if context.reads is None:
        if not (context.spec.member and context.spec.member.watched):
            return Reads([], is_quiet)
        raise Unavailable(
            f"the node lost track of the files that {context.sandbox.id} read; grade it again",
            reason=VOID,
        )
    return Reads([path for path in context.reads.only_read() if path not in written], is_quiet)


def _processes(threads: list[str], *, has_main: bool) -> tuple[list[int], list[int]]:
    """Return the main process with all that it started, and the others.

    The main process is the oldest, and its cgroup has no command.
    """
    processes = sorted(_described({*threads}.intersection(os.listdir("/proc"))))
    main = processes[0][2] if has_main and processes else None
    return (
        [pid for _, pid, cgroup in processes if cgroup == main][:MAX_PROCESSES],
        [pid for _, pid, cgroup in processes if cgroup != main],
    )


def _described(pids: Iterable[str | int]) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start time, the id and the cgroups of each process that has not ended."""
    for pid in pids:
        with suppress(OSError):
            started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[19]
            yield int(started), int(pid), Path(f"/proc/{pid}/cgroup").read_bytes()


def _wall_time(ticks_after_boot: int) -> float:
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted_at + ticks_after_boot / os.sysconf("SC_CLK_TCK")


def _ports(pids: list[int]) -> tuple[int, ...]:
    return tuple(sorted({port for _, port in _listening(pids)}))


def _servers(pids: list[int]) -> set[int]:
    return {pid for pid, _ in _listening(pids)}


def _listening(pids: list[int]) -> Iterator[tuple[int, int]]:
    """Yield each process with each port that it listens on."""
    if listeners := dict(_listeners(pids[0])) if pids else {}:
        for pid in pids:
            yield from ((pid, listeners[file]) for _, file in _files(pid) if file in listeners)


def _listeners(pid: int) -> Iterator[tuple[str, int]]:
    """Yield the listening sockets of a process's network namespace, each with its port."""
    for table in _TCP_TABLES:  # the kernel lists those first
        for row in takewhile(lambda row: row[3] == _LISTEN, _sockets(pid, table)):
            if (port := _port(row[1])) < _FIRST_EPHEMERAL_PORT:
                yield f"socket:[{row[9]}]", port


def _peers(pid: int) -> tuple[tuple[str, ...], tuple[str, ...], dict[str, list[int]]]:
    """The addresses that a network namespace has called, was called by, and still calls."""
    called, called_by, connected_to = set[str](), set[str](), dict[str, set[int]]()
    for table in _TCP_TABLES:
        for row in islice(_sockets(pid, table), MAX_CONNECTIONS):
            if row[3] != _LISTEN and (peer := _IPV4.fullmatch(row[2].partition(":")[0])):
                found = called_by if _port(row[1]) < _FIRST_EPHEMERAL_PORT else called
                found.add(address := socket.inet_ntoa(struct.pack("=I", int(peer[1], 16))))
                if found is called and row[3] == _ESTABLISHED:
                    connected_to.setdefault(address, set()).add(_port(row[2]))
    ports = {address: sorted(each) for address, each in connected_to.items()}
    return tuple(sorted(called)), tuple(sorted(called_by)), ports


def _sockets(pid: int, table: str) -> Iterator[list[str]]:
    with suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
        yield from map(str.split, islice(rows, 1, None))


def _port(endpoint: str) -> int:
    return int(endpoint.partition(":")[2], 16)


def _commands(pids: list[int]) -> Iterator[str]:
    """Yield the start of each command line."""
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            yield file.read(256).replace(b"\0", b" ").decode(errors="replace").strip()


def _was_called(context: SessionContext, main: list[int]) -> bool:
    """Whether another member has sent it a packet. Once it has exited, only TCP is known of."""
    if not main:
        return context.has_accepted()
    with suppress(OSError):
        rows = Path(f"/proc/{main[0]}/net/dev").read_text().splitlines()[2:]
        frames = {
            name: int(count) for name, _, count, *_ in (r.replace(":", " ").split() for r in rows)
        }
        if context.spec.network_of and frames["lo"]:
            return True
        # A bridge sends some frames to all of its ports. IP counts only those for this one.
        has_frames = any(count for name, count in frames.items() if name.startswith("eth"))
        return has_frames and _ip_packets(main[0]) > frames["lo"]
    return False


def _ip_packets(pid: int) -> int:
    """How many a process's network namespace has received, on all of its links."""
    names, counts = map(str.split, Path(f"/proc/{pid}/net/snmp").read_text().splitlines()[:2])
    total = int(counts[names.index("InReceives")])
    with suppress(FileNotFoundError):  # the kernel has no IPv6
        total += int(Path(f"/proc/{pid}/net/snmp6").read_text().split()[1])
    return total


def _is_postgresql(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_bytes() in (b"postgres\n", b"postmaster\n")
    return False


def _written_files(pids: list[int]) -> Iterator[str]:
    """Yield the files that are open for writing, other than logs and the like."""
    for pid in pids:
        for link, file in _files(pid):
            if file.startswith("/") and not names.SERVER_RECORDS.match(os.fsencode(file)):
                with suppress(OSError):
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        yield escape(file)


def _files(pid: int) -> Iterator[tuple[os.DirEntry[str], str]]:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for each in islice(descriptors, MAX_FILES):
            with suppress(OSError):
                yield each, os.readlink(each)
