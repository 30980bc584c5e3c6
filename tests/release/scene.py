"""Where a page's examples run, and what their text takes as given."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import dsec

_PRELUDE = """
sudo() { "$@"; }  # the tests are root
touch "$VARIABLES"; . "$VARIABLES"
set -a; trap 'export -p > "$VARIABLES"' EXIT
"""
_REPO = {
    "src/answer.py": "ANSWER = 42\n",
    "tests/test_it.py": "def test_it(): pass\n",
    "notes": "old\n",
    ".venv/bin/activate": "",
    "setup": "#!/bin/sh\ntouch ready\n",
    "attempt": "#!/bin/sh\ntest -e ready\n",
    "serve": "#!/bin/sh\nexec sleep 600\n",
}
_DIFF = "--- a/notes\n+++ b/notes\n@@ -1 +1 @@\n-old\n+new\n"


class Scene:
    """A page's blocks share the working directory, Python's names and the shell's variables."""

    def __init__(self, folder):
        self.folder = folder
        self.names = {"dsec": dsec}
        self._client = None

    @property
    def client(self):
        if self._client is None:
            self._client = self.names["client"] = dsec.Client()
        return self._client

    def close(self):
        if self._client is not None:
            self._client.close()

    def run(self, block):
        if block.language == "sh":
            self.sh(block.text)
        elif block.language == "sql":
            self.client.sql(block.text)
        else:
            self.names["client"] = self.client
            exec(compile("\n" * block.line + block.text, f"{block.page}.md", "exec"), self.names)

    def sh(self, script):
        subprocess.run(
            ["bash", "-euo", "pipefail", "-c", _PRELUDE + script],
            env=os.environ | {"VARIABLES": str(self.folder / ".variables")},
            stdin=subprocess.DEVNULL,
            check=True,
        )

    def write(self, folder, files):
        for name, text in files.items():
            path = self.folder / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)

    def layer(self, name, at, files):
        self.write(folder := name.partition(":")[0], files)
        self.client.import_image(folder, name, at=at)

    def sandbox(self, image, **options):
        """It is `sandbox` in Python, and `$id` in the shell."""
        made = self.names["sandbox"] = self.client.create(image, **options)
        self.sh(f"id={made.id}")
        return made


def checkout(scene):
    Path(".venv").symlink_to(sys.prefix)


def repo_folder(scene):
    scene.write("repo", _REPO)


def repo_layer(scene):
    scene.layer("repo:3", "/repo", _REPO)


def sandbox_on_repo(scene):
    repo_layer(scene)
    sandbox = scene.sandbox("python", layers=["repo:3"], workdir="/repo")
    sandbox.run("chown -R 1000:1000 /repo")
    scene.names |= {"diff": _DIFF, "urllib": urllib}


def running_sandbox(scene):
    scene.sandbox("python", layers=["repo:3"], workdir="/repo")


def changed_checkout(scene):
    scene.write(".", {"notes": "old\n"})
    scene.sh("git init -q; git add notes; echo new > notes; dsec up --detach")
    scene.sh("id=$(dsec create python --layer repo:1 --workdir /repo)")


def task(scene):
    dockerfile = "FROM python\nARG VERSION\nWORKDIR /task\nCOPY . .\nRUN test $VERSION = 3\n"
    scene.write("task", {"Dockerfile": dockerfile, "test_it.py": "def test_it(): pass\n"})


def solution(scene):
    source = "a, b = map(int, input().split())\nprint(a * b)\n"
    scene.write(".", {"solve.py": source, "cases/1": "6 7\n"})
    scene.names["source"] = source


def hidden_tests(scene):
    repo_layer(scene)
    scene.write("hidden", {"test_hidden.py": "def test_hidden(): pass\n"})


def tasks(scene):
    task = 'image = "busybox"\ncommand = "ls /done"\nsolution = "touch /done"\n'
    scene.write("tasks/one", {"dsec-task.toml": task})


def tools(scene):
    repo_layer(scene)
    scene.write("tools", {"lint": "#!/bin/sh\n"})


def trainer(scene):
    scene.names["train"] = lambda: scene.sandbox("busybox", job="run-7").run("true")


def job_under_way(scene):
    scene.names["train"]()


def past_job(scene):
    with scene.sandbox("busybox", job="run-7", labels={"task": "a"}) as sandbox:
        sandbox.run("true")


def mirrors(scene):
    services = '[network.services]\npypi = ["pypi.example.org"]\nnpm = ["npm.example.org"]\n'
    Path(os.environ["DSEC_HOME"], "dsec.toml").write_text(f"version = 1\n{services}")
    scene.sh("dsec up --detach")


def agent(scene):
    def save(id, outcome, result):
        assert (id, outcome) == ("task-1", "exited")

    scene.layer("agent:3", "/agent", {"loop.py": "import dsec\n"})
    tasks = [SimpleNamespace(id="task-1", json=json.dumps({}))]
    scene.names |= {"tasks": tasks, "key": "not-a-real-key", "save": save}


def vm(scene):
    scene.sandbox("busybox", backend="vm")


def microvm_on_repo(scene):
    repo_layer(scene)
    scene.sandbox("python", backend="microvm", layers=["repo:3"], workdir="/repo")
