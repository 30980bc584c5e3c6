"""The real `docker` command, with Compose and buildx, pointed at a gateway of the test's own."""

import os
import subprocess
from contextlib import contextmanager

from dsec_layers.debian import unpack_package
from tests.gateways.gateway import gateway
from tests.parity.sources import KEPT, scratch

_PLUGINS = "usr/libexec/docker/cli-plugins"


def _debians(package):
    if not (kept := KEPT / f"{package}-trixie").exists():
        with scratch() as folder:
            unpack_package(package, "trixie", folder / package).rename(kept)
    return kept


class Docker:
    """`env` is all that a program needs in order to use it."""

    def __init__(self, variables, folder, compose=None):
        (plugins := folder / "docker/cli-plugins").mkdir(parents=True)
        (plugins / "docker-buildx").symlink_to(
            _debians("docker-buildx") / _PLUGINS / "docker-buildx"
        )
        compose = compose or _debians("docker-compose") / _PLUGINS / "docker-compose"
        (plugins / "docker-compose").symlink_to(compose)
        self.folder, self._program = folder, _debians("docker-cli") / "usr/bin/docker"
        self.env = {name: each for name, each in variables.items() if name.startswith("DOCKER_")}
        self.env["PATH"] = f"{self._program.parent}:{os.environ['PATH']}"
        self.env["DOCKER_CONFIG"] = str(plugins.parent)

    def __call__(self, *words, check=True, **env):
        done = subprocess.run(
            [self._program, *map(str, words)],
            cwd=self.folder,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or done.returncode == 0, f"docker {words}: {done.stdout}{done.stderr}"
        return done


@contextmanager
def docker_gateway(cluster, folder, *flags, compose=None, **env):
    """Its gateway pulls nothing from Docker Hub, whatever a client asks."""
    (settings := folder / "registries.conf").write_text(
        '[[registry]]\nlocation="docker.io"\nblocked=true\n'
    )
    with gateway(
        cluster, *flags, env=env | {"CONTAINERS_REGISTRIES_CONF": str(settings)}
    ) as process:
        yield Docker(process.variables, folder, compose)
