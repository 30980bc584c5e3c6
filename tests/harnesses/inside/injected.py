"""Faults of the platform, caused from inside a harness's process. The cluster is the test's own."""

import asyncio
import os
import signal
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path


def _init_of(marker):
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_bytes() == f"sleep\0{marker}\0".encode():
                return int((process / "status").read_text().partition("PPid:")[2].split()[0])
    return None


async def kill_init(sandbox):
    """Lose a container, by killing its init."""
    marker = str(uuid.uuid4().int % 10**9)
    await sandbox.start(["sleep", marker])
    while not (init := _init_of(marker)):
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
