"""The folder that holds all of one embedded cluster.

config.json     the layout's version, the port, the credentials and the remembered flags
url             the default project's URL, while the cluster runs
run/            locks, the server's configuration, the roster of processes and their metrics' ports
logs/           a file for each process
bus/            JetStream's files: the log
store/          layers and large payloads; with a shared store, only work in progress
nodes/NAME/     a node's sandboxes, guest kernel, templates, swap file, and cache of a shared store
checkpoints/    saved folds; disposable
projection/     the DuckDB file; disposable
"""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct, field

from dsec_events.bus import with_ca
from dsec_events.errors import Unavailable
from dsec_events.spec import Quota
from dsec_events.subjects import DEFAULT_PROJECT
from dsec_layers.location import Location
from dsec_nodes.machine.options import Options

FORMAT = 1
PLATFORM = "platform"


class _Versioned(Struct):
    format: int


class Tls(Struct, frozen=True):
    """Paths of PEM files. Without a `ca`, the system's roots vouch for the certificate."""

    cert: str
    key: str
    ca: str | None = None


class Config(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    host: str = "127.0.0.1"
    port: int | None = None
    fixed_port: bool = False
    """Whether the operator chose the port, so that no other will do."""
    advertise: str | None = None
    """The host in URLs, if it is not `host`."""
    tls: Tls | None = None
    platform_password: str = field(default_factory=secrets.token_hex)
    project_password: str = field(default_factory=secrets.token_hex)
    quota: Quota = field(default_factory=Quota)
    node_silence_seconds: float = 30.0
    store: Location | None = None
    """None for the home's own folder."""
    cache_mb: int = 10_240
    store_patience_seconds: float = 30.0
    node_memory_mb: int | None = None
    overcommit: float | None = None
    swap_mb: int = 0
    ksm: bool = False
    pause_idle_seconds: float | None = 60.0
    machines: Options = field(default_factory=Options)
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None
    fixed_metrics_port: bool = False

    def url(self, user: str, password: str) -> str:
        host = self.advertise or self.host
        server = f"{user}:{password}@{f'[{host}]' if ':' in host else host}:{self.port}"
        return with_ca(f"tls://{server}", self.tls.ca) if self.tls else f"nats://{server}"

    @property
    def platform_url(self) -> str:
        return self.url(PLATFORM, self.platform_password)

    @property
    def project_url(self) -> str:
        return self.url(DEFAULT_PROJECT, self.project_password)


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root = root.resolve()
        self.config = root / "config.json"
        self.url = root / "url"
        self.run = root / "run"
        self.logs = root / "logs"
        self.bus = root / "bus"
        self.store = root / "store"
        self.nodes = root / "nodes"
        self.checkpoints = root / "checkpoints"
        self.projection = root / "projection"

    def make(self) -> None:
        """Make whatever is missing. Each folder is private, as the root may be the user's own."""
        if self.config.exists():
            self.load()  # a layout of another version is left as it is
        private = self.run, self.logs, self.bus, self.store, self.nodes, self.checkpoints
        for folder in (self.root, *private, self.projection):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def load(self) -> Config:
        try:
            data = self.config.read_bytes()
            if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
                raise Unavailable(
                    f"{self.root} has layout {found}, and this release reads layout {FORMAT}. "
                    "Upgrade dsec, or set DSEC_HOME to another folder."
                )
            return msgspec.json.decode(data, type=Config)
        except FileNotFoundError:
            raise Unavailable(f"there is no cluster in {self.root}. Run `dsec up`.") from None
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"{self.config} cannot be read: {error}. Mend it, or remove it to get new "
                "credentials and default settings; the history is kept."
            ) from None

    def save(self, config: Config) -> None:
        write_private(self.config, msgspec.json.format(msgspec.json.encode(config)) + b"\n")

    def announce(self, config: Config) -> None:
        """Tell this host's clients where the cluster is."""
        write_private(self.url, f"{config.project_url}\n".encode())

    def log(self, process: str) -> Path:
        return self.logs / f"{process}.log"

    @contextmanager
    def lock(self, name: str, *, shared: bool = False) -> Iterator[bool]:
        """Hold a lock, and say whether it was had. Only a shared one is waited for.

        The kernel frees it when the last process that has it ends, however that happens.
        """
        with (self.run / f"{name}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                held = False
            yield held

    def locked(self, name: str) -> bool:
        with self.lock(name) as held:
            return not held


def write_private(path: Path, data: bytes) -> None:
    """Replace a file in one step with one that only its owner can read."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
    draft.replace(path)
