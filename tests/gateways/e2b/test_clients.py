"""Other versions of E2B's SDK, its default template, and an agent's loop."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import e2b
import pytest
from e2b import Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.usefixtures("pointed")]

HERE = Path(__file__).parent


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "index.html").write_text("page")
    return tmp_path


def install(requirement, folder):
    command = ["uv", "pip", "install", "--quiet", "--python", sys.executable, "--target", folder]
    subprocess.run([*command, requirement], check=True)


def test_an_older_python_sdk(folder):
    install("e2b==2.45.0", folder / "old")
    env = os.environ | {"PYTHONPATH": str(folder / "old")}
    subprocess.run([sys.executable, HERE / "tour.py"], cwd=folder, env=env, check=True)


@pytest.mark.parametrize("version", ["2.45.0", "2.62.1"])
def test_the_javascript_sdk(folder, version):
    name = f"e2b-{version}"
    flags = ["--no-package-lock", "--ignore-scripts", "--silent", "--prefix", folder]
    subprocess.run(["npm", "install", *flags, f"{name}@npm:e2b@{version}"], check=True)
    shutil.copy(HERE / "tour.mjs", folder)
    subprocess.run(["node", "tour.mjs", name], cwd=folder, check=True)


def test_more_commands_run_at_once_than_the_sdks_own_limit_allows(small):
    script = f"""
import asyncio, e2b
async def main():
    async with await e2b.AsyncSandbox.create({small!r}, memory_mb=512) as sandbox:
        waiting = [await sandbox.commands.run("exec sleep 99", background=True) for _ in range(210)]
        print(len(await sandbox.commands.list()))
        await asyncio.gather(*(each.disconnect() for each in waiting))
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"210\n"


@pytest.mark.parametrize("can_install", [True, False])
def test_the_default_template_has_a_user_with_sudo(client, can_install):
    if not can_install:
        with client.create("python") as plain:
            plain.remove("/usr/bin/apt-get")
            plain.snapshot("without-apt")
        e2b.Template.build(e2b.Template().from_image("without-apt"), "stand-in", memory_mb=512)
    template = None if can_install else "stand-in"
    with Sandbox.create(template, allow_internet_access=False) as sandbox:
        script = """set -e; echo $(whoami) $PWD $0 $(sudo whoami) $(sudo -u nobody whoami)
            A=1 sudo -E sh -c 'echo $A'; sudo -i pwd; echo a | sudo tee /etc/a; sudo B=2 printenv B
            touch /code/a /usr/local/bin/a"""
        words = "user /home/user /bin/bash root nobody 1 /root a 2"
        assert sandbox.commands.run(script).stdout.split() == words.split()
        with pytest.raises(e2b.CommandExitException):
            sandbox.commands.run("sudo -n whoami", user="nobody", cwd="/")
        info = sandbox.get_info()
        assert (info.template_id, info.memory_mb) == (template or "base", 512)


def test_an_agent_fixes_a_repository_and_its_history_has_every_step(client):
    """The agent is scripted: it reads the failure, and edits the line that it names."""
    repository = {
        "repo/mean.py": "def mean(values):\n    return sum(values) / len(value)\n",
        "repo/test_mean.py": "from mean import mean\n\ndef test():\n    assert mean([1, 3]) == 2\n",
    }
    with Sandbox.create(metadata={"task": "mean"}) as sandbox:
        sandbox.files.write_files([{"path": k, "data": v} for k, v in repository.items()])
        sandbox.commands.run("git init -q && git add .", cwd="repo")
        for _ in range(2):
            try:
                sandbox.commands.run("pytest -q --tb=line", cwd="repo")
            except e2b.CommandExitException as failure:
                [line] = (it for it in failure.stdout.splitlines() if it.startswith("/home"))
                path = line.partition(":")[0]
                sandbox.files.write(path, sandbox.files.read(path).replace("(value)", "(values)"))
        diff = sandbox.commands.run("git diff", cwd="repo").stdout
    assert "+    return sum(values) / len(values)" in diff
    steps = client.history(sandbox.sandbox_id).steps
    assert [step.action.kind for step in steps] == [
        "write",
        "write",
        "run",
        "run",
        "write",
        "run",
        "run",
    ]
    rows = client.sql(
        "select exit_code from commands join sandboxes using (serial)"
        " where labels['task'] = 'mean' order by step"
    )
    assert [row["exit_code"] for row in rows] == [0, 1, 0, 0]
