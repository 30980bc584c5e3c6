"""The leak check as users meet it: through the client, the command line and a sandbox."""

import pytest

import dsec
from dsec.images.layers import LeakWarning
from tests.layers.repositories import at_a, fix_and_reset

pytestmark = pytest.mark.filterwarnings("error::dsec.LeakWarning")


@pytest.fixture
def repo(tmp_path):
    return at_a(tmp_path / "repo")


def test_import_warns_and_a_scrub_takes_the_fix_but_not_the_history(client, repo):
    fix = fix_and_reset(repo)
    with pytest.warns(LeakWarning, match=r"/repo/\.git has.*1 commit.*scrub=True"):
        leaky = client.import_image(repo, "leaky", at="/repo")
    clean = client.import_image(repo, "clean", at="/repo", scrub=True)
    assert client.inspect_image("leaky").leaks == leaky.leaks != ()
    assert (clean.layers[:-1], clean.leaks) == (leaky.layers, ())

    script = f"git log --format=%s; git status -s; git describe; git cat-file -e {fix}"
    with (
        client.create("python", layers=["leaky"], workdir="/repo") as control,
        client.create("python", layers=["clean"], workdir="/repo") as sandbox,
    ):
        before, after = control.run(script), sandbox.run(script)
        assert (before.exit_code, after.exit_code, after.text) == (0, 1, before.text)
        assert after.text.startswith("A\nfirst\nv1-1-g")
        work = "git fsck && git -c user.name=a -c user.email=a commit --allow-empty -m next"
        assert sandbox.run(work).exit_code == 0
        sandbox.snapshot("further")
        assert sandbox.run("git reset --hard HEAD~ && cd / && mv repo moved").exit_code == 0
        with pytest.warns(LeakWarning, match=r"/moved/\.git has.*1 commit"):
            sandbox.snapshot("back")


@pytest.mark.slow
def test_the_command_line_tells_of_leaks_in_imports_and_builds(cluster, repo):
    fix_and_reset(repo)
    (repo / "Dockerfile").write_text("FROM busybox\nCOPY . /src\n")
    for command in (("import", repo, "told", "--at", "/src"), ("build", repo, "told")):
        done = cluster.dsec("image", *command)
        assert done.stdout == "told\n"
        assert "dsec: warning: told: /src/.git has" in done.stderr
        assert "--scrub" in done.stderr
        assert "3 objects" in cluster.dsec("image", "inspect", "told").stdout
        assert "warning" not in cluster.dsec("image", *command, "--scrub").stderr


def test_a_scrub_that_fails_moves_no_name(client, repo):
    (repo / ".git/HEAD").write_text("nonsense")
    with pytest.raises(dsec.InvalidRequest, match="cannot scrub"):
        client.import_image(repo, "unscrubbed", scrub=True)
    assert "unscrubbed" not in [image.name for image in client.list_images()]
