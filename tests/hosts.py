"""A deployment whose hosts are network namespaces on one bridge, with no route to anywhere else."""

import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dsec
from dsec_nodes.container import linux
from tests.cluster import Cluster, until

NETWORK = "10.88.0"


class Namespace:
    """It lasts as long as the process that holds it, which ends with its input."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", "--net", "--target", str(self.pid)]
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

    def __init__(self, stack, switch, name, number):
        self.name, self.address = name, f"{NETWORK}.{number}"
        self._switch, self._port = switch, f"port{number}"
        self.namespace = Namespace(stack)
        switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.namespace.pid}",
            f"link set {self._port} master bridge0 up",
        )
        self.namespace.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")
        super().__init__(enter=self.namespace.enter)

    def cut_off(self):
        """Drop its packets. Its link stays up, so it notices nothing but the silence."""
        self._switch.ip(f"link set {self._port} nomaster")

    def reconnect(self):
        self._switch.ip(f"link set {self._port} master bridge0")


class Deployment:
    """`with Deployment()` brings up control hosts, as the manual does, and a client beside them.

    `settings` is added to each control host's file. They run nodes too, unless `runs` says no.
    """

    def __init__(self, servers=3, settings="", runs=("control", "node")):
        self._servers, self._settings, self._runs = servers, settings, list(runs)
        self.hosts = []

    def __enter__(self):
        with ExitStack() as self._stack:
            self.store = Path(tempfile.mkdtemp(prefix="dsec-test-store-"))
            self._stack.callback(shutil.rmtree, self.store)
            self.switch = Namespace(self._stack)
            self.switch.ip(
                "link add bridge0 type bridge",
                f"address add {NETWORK}.254/24 dev bridge0",
                "link set bridge0 up",
            )
            self._namespaces = self._stack.enter_context(ExitStack())
            self._stack.callback(self._close_hosts)
            self.control = [self.add_host(f"ctl-{n + 1}") for n in range(self._servers)]
            self._start()
            self.client = self._stack.enter_context(self.connect())
            nodes = self._servers if "node" in self._runs else 0
            until(lambda: len(self.client.status().nodes) == nodes)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_host(self, name):
        """A host with an empty home."""
        self.hosts.append(Host(self._namespaces, self.switch, name, len(self.hosts) + 1))
        return self.hosts[-1]

    def add_node(self, name, settings=""):
        """A host that has joined as the node `name`, and runs. `settings` begins its file."""
        host = self.add_host(name)
        (host.home / "dsec.toml").write_text(settings)
        host.dsec("node", "join", "-", input=self.control[0].dsec("node", "add", name).stdout)
        return host

    def connect(self, url=None, **options):
        with self.switch.visit():
            ca = self.control[0].home / "tls" / "ca.pem"
            return dsec.Client(url or self.control[0].url, ca=ca, **options)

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
