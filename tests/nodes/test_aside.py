"""Files that leave a volume for a while come back, whatever has happened to their places."""

import errno
import subprocess
from pathlib import Path

import pytest

from dsec_nodes.volumes import aside
from tests.grading.conftest import write_tree

FILES = {"a/test_1.py": "1", "a/go-build/test_2.py": "2", "a/go-build/notes": "3"}
PATHS = ["a/test_1.py", "a/go-build/test_2.py", "a/gone.py"]


def files(root):
    found = (each for each in root.rglob("*") if each.is_file())
    return {str(each.relative_to(root)): each.read_text() for each in found}


@pytest.fixture
def content(tmp_path):
    aside.move_out(content := write_tree(tmp_path / "upper", FILES), "host", PATHS)
    assert files(content) == {}
    return content


def fill(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", refuse)


@pytest.mark.parametrize(
    "meanwhile",
    [
        "true",
        "echo theirs >a/test_1.py",
        "mkdir -p a/test_1.py/b a/go-build/c",
        "rmdir a",
        "rmdir a; touch a",
        "rmdir a; ln -s .. a",
        "ln -s .. a/go-build; ln -s nowhere a/test_1.py",
    ],
)
def test_they_return_to_a_place_that_was_taken_or_removed(content, meanwhile):
    subprocess.run(["sh", "-ec", meanwhile], cwd=content, check=True)
    aside.move_back(content, "host")
    assert (files(content), [*content.parent.iterdir()]) == (FILES, [content])


def test_those_that_do_not_fit_return_later_and_replace_no_newer_work(content, monkeypatch):
    (content / "a").rmdir()
    with monkeypatch.context() as full:
        fill(full)
        aside.move_back(content, "host")
    write_tree(content, newer := {"a/test_1.py": "newer"})
    aside.move_out(content, "host", ["a/test_1.py"])
    aside.move_back(content, "host")
    assert files(content) == FILES | newer


def test_a_return_that_was_cut_short_goes_on(content, monkeypatch):
    def crash(*_, **__):
        raise SystemExit

    with monkeypatch.context() as crashing, pytest.raises(SystemExit):  # noqa: PT012
        crashing.setattr(Path, "unlink", lambda path, missing_ok=False: missing_ok or crash())
        aside.move_back(content, "host")
    aside.move_back(content, "host")
    assert files(content) == FILES
