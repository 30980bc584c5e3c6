"""dsec as others get it: built from a copy of the project, and installed far from this checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.cli.test_tls import certify, certify_server, flags
from tests.cluster import Cluster

CHECKOUT = Path(__file__).parents[2]
JOB = """
import dsec, dsec_replay

assert dsec.__file__.startswith({prefix!r}), dsec.__file__
with dsec.Client() as client:
    with client.create("busybox", job="run-7") as sandbox:
        sandbox.write("/a", "6 * 7")
        print(sandbox.run("echo $(($(cat /a)))").text, end="")
    print(client.sql("select count(*) as n from sandboxes")[0]["n"])
    print(client.report("summary").sections.keys() == {{"summary"}})
    print(dsec_replay.replay(client, sandbox.id).diverged_at)
"""
DONE = "42\n1\nTrue\nNone\n"
NOT_LINUX = """
import asyncio, os, signal, sys

sys.platform = "darwin"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
del os.pidfd_open, os.memfd_create, os.O_PATH, os.O_TMPFILE, os.getxattr, os.listxattr
del os.sched_getaffinity, signal.pidfd_send_signal
"""


def run(*command, env=None, **options):
    clean = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        [*map(str, command)], env=clean | (env or {}), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture
def folder():
    """One that any user can enter, with a git repository of the project in `source`."""
    with tempfile.TemporaryDirectory(prefix="dsec-test-") as name:
        os.chmod(name, 0o755)
        source = Path(name, "source")
        listing = ["ls-files", "--cached", "--others", "--exclude-standard"]
        for file in run("git", "-c", "safe.directory=*", *listing, cwd=CHECKOUT).splitlines():
            if (CHECKOUT / file).exists():
                (source / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / file, source / file)
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "--all"], [*author, "commit", "--message", "All"]):
            run("git", *command, cwd=source)
        yield Path(name)


def install_wheel(folder, env=None):
    """By way of the sdist, so that it is whole too."""
    run("uv", "build", "--out-dir", "dist", "source", cwd=folder, env=env)
    (wheel,) = folder.glob("dist/*.whl")
    run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)
    pins = ["--constraint", CHECKOUT / "requirements.txt", "--link-mode", "copy"]
    run("uv", "pip", "install", "--python", "venv", *pins, wheel, cwd=folder)
    shutil.rmtree(folder / "source")
    return wheel


def do_the_main_job(folder):
    programs, env = folder / "venv/bin", {"DSEC_HOME": str(folder / "home"), "DSEC_URL": ""}
    try:
        run(programs / "dsec", "doctor", "--fix", env=env, cwd=folder)  # a download, on Debian 12
        run(programs / "dsec", "up", "--detach", env=env, cwd=folder)
        job = JOB.format(prefix=str(folder))
        assert run(programs / "python", "-c", job, env=env, cwd=folder) == DONE
    finally:
        run(programs / "dsec", "down", env=env, cwd=folder)


def test_a_wheel_has_all_that_it_needs_and_runs_the_main_job(folder):
    packages = [path.parent for path in (folder / "source").glob("*/dsec*/__init__.py")]
    files = {str(f.relative_to(p.parent)) for p in packages for f in p.rglob("*") if f.is_file()}
    wheel = install_wheel(folder)
    assert {f"{package.name}/py.typed" for package in packages} <= files
    assert files | {"dsec_nodes/bin/dsec-init"} <= set(zipfile.ZipFile(wheel).namelist())
    do_the_main_job(folder)


@pytest.mark.slow
def test_pip_installs_it_from_a_git_url(folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", f"git+file://{folder}/source")
    shutil.rmtree(folder / "source")
    do_the_main_job(folder)


@pytest.mark.slow
def test_a_client_needs_no_compiler_no_root_and_nothing_of_linux(folder):
    """Another system is simulated: what only Linux or Unix has is taken out of Python."""
    assert install_wheel(folder, {"CC": "false"}).name.endswith("-py3-none-any.whl")
    run("uv", "pip", "uninstall", "--python", "venv", "pyseccomp", "qemu.qmp", "uvloop", cwd=folder)
    certify(folder, "ca", "-addext", "keyUsage=critical,keyCertSign")
    certify_server(folder, "ca")
    with Cluster(*flags(folder)) as cluster:
        env = {"DSEC_URL": cluster.dsec("url").stdout.strip(), "DSEC_CA": str(folder / "ca.pem")}

        def as_nobody(code):
            python = folder / "venv/bin/python"
            return run(python, "-c", NOT_LINUX + code, env=env, cwd=folder, user=65534, group=65534)

        assert as_nobody(JOB.format(prefix=str(folder))) == DONE
        cli = "from dsec_cli.main import main; sys.argv[1:] = {!r}.split(); main()"
        assert as_nobody(cli.format("run busybox -- echo hi")) == "hi\n"
        assert "local" in as_nobody(cli.format("status"))
        with pytest.raises(AssertionError, match="dsec: a cluster runs only on Linux"):
            as_nobody(cli.format("up"))
