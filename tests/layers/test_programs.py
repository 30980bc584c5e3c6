import os
import select
import subprocess
import sys

import pytest

from dsec_events.model.errors import Unavailable
from dsec_layers.programs import output_of


def test_a_missing_program_names_its_package(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, path=None: name != "zstd" and name)
    with pytest.raises(Unavailable, match="apt install zstd"):
        output_of(["zstd"], timeout=10)


def test_a_failure_includes_the_programs_stderr():
    with pytest.raises(Unavailable, match="status 3: no luck"):
        output_of(["sh", "-c", "echo no luck >&2; exit 3"], timeout=10)


def test_the_wait_is_bounded():
    with pytest.raises(Unavailable, match="sleep did not finish"):
        output_of(["sleep", "60"], timeout=0.05)


def test_a_child_dies_with_its_parent():
    script = (
        "from dsec_layers.programs import running\n"
        "with running(['sh', '-c', 'echo $$; exec sleep 60'], timeout=60, stdout=1): input()"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
    ended, _, _ = select.select([child], [], [], 20)
    os.close(child)
    assert ended
