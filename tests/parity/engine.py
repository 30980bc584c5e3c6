"""A Docker engine of the tests' own, in private network and mount namespaces."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from dsec_layers.debian import unpack_package
from tests.cluster import until
from tests.parity.sources import KEPT, scratch

PROGRAMS = KEPT / "docker"
"""Debian's packages are unpacked here, as installing them could clash with the host's Docker."""
_PACKAGES = {
    **dict.fromkeys(("docker.io", "docker-cli", "docker-buildx", "containerd"), "trixie"),
    **dict.fromkeys(("runc", "tini"), "bookworm"),  # Debian 13's runc needs a later glibc
}

# The engine writes to /run, /etc and /opt, whatever its options say.
_START = """
set -e
ip link set lo up
mount --make-shared /
mount -t tmpfs tmpfs /run
for folder in etc opt; do
    mkdir $folder $folder.work
    mount -t overlay overlay -o lowerdir=/$folder,upperdir=$folder,workdir=$folder.work /$folder
done
echo '{}' >daemon.json
exec dockerd --config-file daemon.json --host "$DOCKER_HOST" --data-root "$PWD/data" \
    --exec-root "$PWD/exec" --pidfile pid --default-ulimit "nofile=$(ulimit -Hn)" "$@"
"""


def _install():
    with scratch() as folder:
        for package, suite in _PACKAGES.items():
            files = unpack_package(package, suite, folder / package)
            shutil.copytree(files, folder / "all", symlinks=True, dirs_exist_ok=True)
        (folder / "all").rename(PROGRAMS)


def compose_program():
    """Docker Compose: the program on PATH, or else conda-forge's."""
    folder = KEPT / "docker-compose"
    if not (found := shutil.which("docker-compose")) and not folder.exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, "docker-compose"], check=True)
    return found or folder / "bin/docker-compose"


class Engine:
    """`with Engine()` starts one, and afterwards ends it and removes all that it made.

    With `networks`, it has Docker's default bridge and firewall rules, inside its own namespace.
    """

    def __init__(self, *, networks=False):
        self._options = [] if networks else ["--bridge=none", "--iptables=false"]

    def __enter__(self):
        if not PROGRAMS.exists():
            _install()
        self._folder = Path(tempfile.mkdtemp(prefix="dsec-docker-"))
        self._env = {
            "PATH": f"{PROGRAMS}/usr/bin:{PROGRAMS}/usr/sbin:{os.environ['PATH']}",
            "DOCKER_HOST": f"unix://{self._folder}/socket",
            "DOCKER_CONFIG": str(self._folder / "client"),
        }
        (client := self._folder / "client").mkdir()
        (client / "cli-plugins").symlink_to(PROGRAMS / "usr/libexec/docker/cli-plugins")
        log = self._folder / "log"
        options = [f"--cgroup-parent={self._folder.name}", *self._options]
        with log.open("wb") as output:
            self._daemon = subprocess.Popen(
                ["unshare", "--net", "--mount", "sh", "-c", _START, "sh", *options],
                cwd=self._folder,
                env=self._env,
                stdout=output,
                stderr=output,
            )

        def serves():
            assert self._daemon.poll() is None, log.read_text()
            return self.docker("version", check=False).returncode == 0

        try:
            until(serves, 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._daemon.terminate()
        self._daemon.wait()
        for cgroup in _own_cgroups():
            for folder, _, _ in os.walk(cgroup / self._folder.name, topdown=False):
                os.rmdir(folder)
        shutil.rmtree(self._folder)

    @property
    def host(self):
        return self._env["DOCKER_HOST"]

    def docker(self, *args, check=True, timeout=1500):
        return self._call("docker", args, check, timeout)

    def compose(self, *args):
        return self._call(compose_program(), args, check=True, timeout=300)

    def _call(self, program, args, check, timeout):
        done = subprocess.run(
            [program, *map(str, args)],
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, f"{program} {args}: {done.stderr.decode()}"
        return done


def _own_cgroups():
    """A relative `--cgroup-parent` is made below each of these."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        hierarchy = controllers.removeprefix("name=")
        yield Path("/sys/fs/cgroup", hierarchy, path.lstrip("/"))
        if not hierarchy:
            yield Path("/sys/fs/cgroup/unified", path.lstrip("/"))
