"""Faults of the platform, caused from inside a harness's process. The cluster is the test's own."""

import asyncio
import os
import signal
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path


def new_marker():
    return str(uuid.uuid4().int % 10**9)


def _init_above(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert len(status["NSpid"]) > 1, "this process is in no container"
    return int(pid) if status["NSpid"][-1] == "1" else _init_above(status["PPid"][0])


def init_of(marker):
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_bytes() == f"sleep\0{marker}\0".encode():
                return _init_above(process.name)
    return None


async def kill_init(sandbox):
    """Lose a container, by killing its init."""
    marker = new_marker()
    await sandbox.start(["sleep", marker])
    await kill_init_at(marker)


async def kill_init_at(marker):
    """Wait for `sleep MARKER` to run in a container, and kill that container's init."""
    while not (init := init_of(marker)):
        await asyncio.sleep(0.02)
    os.kill(init, signal.SIGKILL)


@contextmanager
def node_away(sandbox, patience=0.1):
    """Freeze the node agent for longer than the client waits. The sandbox works afterwards."""
    connection, node = sandbox._connection, int(os.environ["NODE_PID"])
    usual, connection.patience = connection.patience, patience
    os.kill(node, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(node, signal.SIGCONT)
        connection.patience = usual
