"""Ways to take a node's agent or its egress proxies from a `tests.cluster.Cluster`."""

import os
import select
import signal
from contextlib import ExitStack, contextmanager

from dsec_nodes.network import files
from tests.cluster import frozen


def end(pid, number=signal.SIGKILL):
    """Send a signal, and return once the process has ended."""
    handle = os.pidfd_open(pid)
    try:
        signal.pidfd_send_signal(handle, number)
        assert select.select([handle], [], [], 60)[0], f"{pid} outlived {number.name}"
    finally:
        os.close(handle)


@contextmanager
def agent_away(cluster, number=signal.SIGKILL):
    """No agent runs during the block, which must end within the node's silence limit.

    With SIGTERM the agent ends in order. The supervisor starts the next one after the block.
    """
    agent = cluster.pid("node")
    with frozen(cluster.pid("supervisor")):
        end(agent, number)
        yield


@contextmanager
def host_down(cluster, call=lambda up: up()):
    """The documented upgrade: only sandboxes and proxies run during the block, and no bus does.

    `call` runs `dsec up`. Pass `world.on_node` for a cluster in a `World`.
    """
    cluster.dsec("down", "--keep-sandboxes")
    try:
        yield
    finally:
        call(cluster.up)


def proxies(cluster):
    """The pid of each egress proxy, by its name. There is none until a sandbox has a network."""
    return files.running(cluster.home / "nodes")


def kill_proxies(cluster):
    """SIGKILL them all, and return how many there were. Their running commands become void."""
    for pid in (pids := proxies(cluster).values()):
        end(pid)
    return len(pids)


@contextmanager
def proxies_stalled(cluster):
    """They stand still during the block. The agent notices after 2.5 s, and kills them after 30."""
    with ExitStack() as stack:
        for pid in proxies(cluster).values():
            stack.enter_context(frozen(pid))
        yield
