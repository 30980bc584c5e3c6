"""A deployment whose hosts are network namespaces on one bridge, with no route to anywhere else."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import dsec
from dsec_cluster.home import Home
from dsec_cluster.pidfile import PidFile
from dsec_events.transport.bus import Bus
from dsec_nodes.host import linux
from tests.cluster import Cluster, until
from tests.remains import cgroups

NETWORK = "10.88.0"

# All that grows is on it. `run/` and the settings stay where the tests can read them.
_SMALL_DISK = """
    cd "$1" && mkdir disk && mount -t tmpfs -o "size=$2m" disk disk
    for folder in bus checkpoints logs nodes projection store; do
        mkdir -m 700 $folder disk/$folder && mount --bind disk/$folder $folder
    done
"""


def _fill(file):
    while True:
        file.write(bytes(1 << 20))


class Namespace:
    """It lasts as long as the process that holds it, which ends with its input."""

    def __init__(self, stack, *, mounts=False):
        kinds = ["--net", "--mount"] if mounts else ["--net"]
        command = ["unshare", *kinds, "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(command, **pipes, start_new_session=True)  # it outlasts Ctrl-C
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", *kinds, "--target", str(self.pid)]
        self.ip("link set lo up")

    def ip(self, *commands):
        argv = [*self.enter, "ip", "-batch", "-"]
        subprocess.run(argv, input="\n".join(commands), text=True, check=True)

    @contextmanager
    def visit(self):
        """Have this thread, and the threads that it starts, in here for a while."""
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as there:
            linux.syscall("setns", there.fileno(), linux.CLONE_NEWNET)
            try:
                yield
            finally:
                linux.syscall("setns", home.fileno(), linux.CLONE_NEWNET)


class Host(Cluster):
    """One host's home, driven through the command line in its namespace."""

    def __init__(self, stack, switch, name, number, disk_mb=None, *, own_mounts=False):
        own_mounts = own_mounts or disk_mb is not None
        self.name, self.address = name, f"{NETWORK}.{number}"
        self._switch, self._port = switch, f"port{number}"
        self.namespace = Namespace(stack, mounts=own_mounts)
        switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.namespace.pid}",
            f"link set {self._port} master bridge0 up",
        )
        self.namespace.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")
        super().__init__(enter=self.namespace.enter)
        root = f"/proc/{self.namespace.pid}/root" if own_mounts else ""
        self.seen = Path(f"{root}{self.home}")
        """The home as the host sees it."""
        self.node = self.seen / "nodes" / name
        if disk_mb:
            mount = [*self.namespace.enter, "sh", "-ec", _SMALL_DISK, "-", self.home, str(disk_mb)]
            subprocess.run(mount, check=True)

    @property
    def serves(self):
        roster = PidFile.read(Home(self.home))
        return bool(roster and roster.supervisor.alive)

    def logs(self):
        return sorted(self.seen.glob("logs/*.log"))

    def log(self, process):
        return (self.seen / "logs" / f"{process}.log").read_text(errors="replace")

    def processes(self):
        """The pids of all that runs on it: in its network, or in a cgroup of its node."""
        found, network = set(), os.readlink(f"/proc/{self.namespace.pid}/ns/net")
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if os.readlink(link) == network:
                    found.add(int(link.parts[2]))
        for cgroup in cgroups(self.node) if self.node.exists() else ():
            for folder, _, _ in os.walk(cgroup):
                with suppress(OSError):
                    found.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
        return found - {self.namespace.pid, os.getpid()}  # the test may be on a visit

    def crash(self):
        """End all of its processes, and let no peer hear of it. Its files and page cache stay."""

        def kill_all():
            for pid in (pids := self.processes()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for cgroup in cgroups(self.node) if self.node.exists() else ():
                for state in Path(cgroup).rglob("freezer.state"):  # on v1, the frozen cannot die
                    with suppress(OSError):
                        state.write_text("THAWED")
            return not pids

        self.cut_off()
        until(kill_all)

    @contextmanager
    def disk_full(self, leaving_mb=0):
        """Only for a host with a disk of its own."""
        filler = self.seen / "disk" / "filler"
        with filler.open("wb", buffering=0) as file:
            if leaving_mb:
                size = shutil.disk_usage(filler).free - (leaving_mb << 20)
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                with pytest.raises(OSError, match="No space left"):
                    _fill(file)
        try:
            yield
        finally:
            filler.unlink()

    def cut_off(self):
        """Drop its packets. Its link stays up, so it notices nothing but the silence."""
        self._switch.ip(f"link set {self._port} nomaster")

    def reconnect(self):
        self._switch.ip(f"link set {self._port} master bridge0")


class Deployment:
    """`with Deployment()` brings up control hosts, as the manual does, and a client beside them.

    `settings` is added to each control host's file. They run nodes too, unless `runs` says no.
    With `disk_mb`, each host has a tmpfs of that size for a disk.
    """

    def __init__(
        self, servers=3, settings="", runs=("control", "node"), disk_mb=None, patience=None
    ):
        self._disk_mb, self._patience = disk_mb, patience
        self._servers, self._settings, self._runs = servers, settings, list(runs)
        self.hosts, self._numbers = [], itertools.count(1)

    def __enter__(self):
        with ExitStack() as self._stack:
            self.store = Path(tempfile.mkdtemp(prefix="dsec-test-store-"))
            self._stack.callback(shutil.rmtree, self.store)
            self.switch = Namespace(self._stack)
            self.switch.ip(
                "link add bridge0 address 02:00:00:00:00:fe type bridge",  # else it takes a port's
                f"address add {NETWORK}.254/24 dev bridge0",
                "link set bridge0 up",
            )
            self._namespaces = self._stack.enter_context(ExitStack())
            self._stack.callback(self._close_hosts)
            self.control = [self.add_host(f"ctl-{n + 1}") for n in range(self._servers)]
            self._start()
            self.client = self._stack.enter_context(self.connect(patience=self._patience))
            nodes = self._servers if "node" in self._runs else 0
            until(lambda: len(self.client.status().nodes) == nodes)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_host(self, name):
        """A host with an empty home."""
        number = next(self._numbers)
        self.hosts.append(Host(self._namespaces, self.switch, name, number, self._disk_mb))
        return self.hosts[-1]

    def add_node(self, name, settings=""):
        """A host that has joined as the node `name`, and runs. `settings` begins its file."""
        host = self.add_host(name)
        (host.home / "dsec.toml").write_text(settings)
        host.dsec("node", "join", "-", input=self.control[0].dsec("node", "add", name).stdout)
        return host

    def remove_node(self, host):
        self.hosts.remove(host)
        host.close()
        self.client.remove_node(host.name)

    def connect(self, url=None, **options):
        with self.switch.visit():
            ca = self.control[0].home / "tls" / "ca.pem"
            return dsec.Client(url or self.control[0].url, ca=ca, **options)

    def url_of(self, host):
        """The default project's, with no other server than this host's."""
        (alone,) = (each for each in host.url.split(",") if f"@{host.address}:" in each)
        return alone.partition("?")[0]

    def leader(self, stream="EVENTS"):
        """The host whose server leads the stream, once all three have the whole of it."""

        async def ask():
            bus = await Bus.connect(Home(self.control[0].home).load().platform_url)
            try:
                return await bus.exchange(f"$JS.API.STREAM.INFO.{stream}", b"{}", patience=120)
            finally:
                await bus.close()

        def settled():
            with self.switch.visit():
                group = json.loads(asyncio.run(ask())).get("cluster", {})
            current = [replica["current"] for replica in group.get("replicas", ())]
            return (current == [True, True] and group.get("leader")) or time.sleep(0.3)

        name = until(settled, 120)
        (host,) = (h for h in self.control if name.startswith(h.address.replace(".", "-") + "-"))
        return host

    def writer(self, role):
        """The name in the log of whoever has a service's role."""
        claims = "select writer from events where kind = 'role_claimed' and accepted"
        last = f"{claims} and (data ->> 'role') = ? order by sequence desc limit 1"
        return self.client.sql(last, [role])[0]["writer"]

    def holder(self, role):
        """The host that has a service's role."""
        said = f"holds the role of {role}, as {self.writer(role)}"
        logs = [(host, log) for host in self.control for log in host.logs()]
        return until(lambda: next((host for host, log in logs if said in log.read_text()), None))

    def server_of(self, node):
        """The host that a node's agent is connected to, if any."""
        argv = [*node.namespace.enter, "ss", "--tcp", "-Hnp", "state", "established"]
        lines = subprocess.check_output(argv, text=True).splitlines()
        own = "".join(line for line in lines if f"pid={node.pid('node')}," in line)
        return next((host for host in self.control if f" {host.address}:" in own), None)

    def _start(self):
        first, *others = self.control
        first.dsec("init", *(host.address for host in self.control), "--store", self.store)
        text = (first.home / "dsec.toml").read_text()
        for host in others:
            shutil.copy(first.home / "secrets.json", host.home)
            shutil.copytree(first.home / "tls", host.home / "tls")
        for host in self.control:
            own = f"runs = {self._runs}\nnode.name = {host.name!r}\n{text}\n{self._settings}"
            (host.home / "dsec.toml").write_text(own)
            host.up()

    def _close_hosts(self):
        """Nodes first, so that the bus hears their sandboxes end."""
        for host in self.hosts:
            host.reconnect()
        with ThreadPoolExecutor(len(self.hosts)) as threads:
            for hosts in (self.hosts[self._servers :], self.hosts[: self._servers]):
                list(threads.map(Host.close, hosts))
