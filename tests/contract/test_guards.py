"""`protect` and `hide` against the sandbox's root. Each act first works in a sandbox without."""

import pytest

import dsec

SECRET = "the answer is 42"
CHANGES = [
    "echo x >/task/tests/check",
    "truncate -s0 /task/tests/check",
    "chmod 777 /task/tests/check",
    "chown 5 /task/tests/check",
    "touch /task/tests/check",
    "rm /task/tests/check",
    "mv /task/tests/check /task/other",
    "echo x >/task/new && mv /task/new /task/tests/check",
    "ln /task/tests/check /task/hard && echo x >/task/hard",
    "ln -s tests/check /task/soft && echo x >/task/soft",
    "exec 3</task/tests/check; echo x >/proc/self/fd/3",
    "echo x >/proc/self/root/task/tests/check",
    'python -c \'import os; os.chroot("/task"); open("/tests/check", "w")\'',
    "mv /task/tests /task/old",
    "mv /task /old",
]


@pytest.fixture(scope="module")
def task(cluster):
    """Debian, with a task in /task and a link to it."""
    with dsec.Client(cluster.url) as client, client.create("python") as box:
        made = box.run(f"""set -e; mkdir -p /task/tests /task/answers /task/gone /home/agent
            echo honest >/task/tests/check; ln /task/tests/check /task/twin
            echo {SECRET} | tee /task/answers/one >/task/solution
            chown 7:8 /home/agent; chmod 2750 /home/agent; touch -d @1000 /home/agent
            ln -s /task/../task /current; ln -s loop /loop; ln -s /proc/self /me""")
        assert made.exit_code == 0, made.text
        box.snapshot("guarded-task")
    return "guarded-task"


@pytest.mark.parametrize("act", CHANGES)
def test_root_cannot_change_a_guarded_path(create, task, act):
    assert create(task).run(act).exit_code == 0
    for path in ("/task/tests/check", "/task/tests"):
        box = create(task, protect=[path])
        assert box.run(act).exit_code != 0
        assert box.read("/task/tests/check") == b"honest\n"
    assert create(task, hide=["/task/tests/check"]).run(act).exit_code != 0


def test_the_rest_stays_as_free_as_before(create, task):
    box = create(task, protect=["/task/tests/check"], hide=["/task/answers"])
    moves = "import os; os.rename('/tmp/a', '/task/tests/a'); os.link('/task/tests/a', '/tmp/b')"
    result = box.run(f'touch /tmp/a && python -c "{moves}" && mv /task/gone /gone && df >/dev/null')
    assert (result.exit_code, result.text) == (0, "")


def test_another_hard_link_in_the_image_is_a_file_of_its_own(create, task):
    box = create(task, protect=["/task/tests/check"])
    result = box.run("echo x >/task/twin; cat /task/twin /task/tests/check")
    assert result.text == "x\nhonest\n"


@pytest.mark.parametrize("path", ["/task/tests/check", "/task/tests", "/current/tests/"])
def test_another_hard_link_to_a_hidden_file_is_hidden_too(create, task, path):
    assert create(task, hide=["/task/answers"]).read("/task/twin") == b"honest\n"
    for _ in range(2):  # the second time, the node remembers
        box = create(task, hide=[path])
        assert box.read("/task/twin") == b""
    assert box.run("mv /task/twin /task/moved").exit_code != 0
    with box.fork(1)[0] as fork:
        assert fork.read("/task/twin") == b""


def test_hard_links_that_are_too_many_to_hide_are_refused(create):
    box = create()
    box.run("mkdir /a /b; echo x >/a/f; for n in $(seq 300); do ln /a/f /b/$n; done")
    image = box.snapshot(f"linked-{box.id}").name
    with pytest.raises(dsec.InvalidRequest, match="as hard links, such as '/b/"):
        create(image, hide=["/a"])
    assert create(image, hide=["/a", "/b"]).list("/b") == []


@pytest.mark.parametrize("act", ["rm /current", "ln -sfn /tmp /current", "mv /task /old"])
def test_links_on_the_way_are_held_too(create, task, act):
    assert create(task).run(act).exit_code == 0
    box = create(task, protect=["/current/tests/check"])
    assert box.run(act).exit_code != 0
    assert box.run("echo x >/task/tests/check; cat /current/tests/check").stdout == b"honest\n"


@pytest.mark.parametrize(
    "swap",
    ["mv /fake /bin/bash", "mv /fake /usr/local/bin/bash", "mkdir /b; mv /fake /b/bash; rm /bin"],
)
def test_a_protected_shell_is_the_one_that_runs(create, swap):
    box = create("python", protect=["/bin/bash"])
    box.write("/fake", "#!/usr/bin/dash\necho forged\n", mode=0o755)
    box.run(f"{swap}; /usr/bin/mv -T /b /bin")
    assert box.run("echo real").text == box.shell().run("echo real").text == "real\n"


def test_hidden_paths_are_empty(create, task):
    look = f"grep -rl '{SECRET}' /task /current/ /proc/self/root/task /proc/task"
    assert len(create(task).run(look).stdout.split()) == 6
    box = create(task, hide=["/task/answers", "/current/solution"])
    assert box.run(look).stdout == b""
    assert box.run("ls -A /task/answers; touch /task/answers/new").stdout == b""
    assert (box.list("/task/answers"), box.read("/task/solution")) == ([], b"")


def test_file_calls_obey_the_guards(create, task, tmp_path):
    box = create(task, protect=["/task/tests"], hide=["/task/answers", "/task/solution"])
    (tmp_path / "up").mkdir()
    (tmp_path / "up/check").write_text("forged")
    for call in (
        lambda: box.write("/task/tests/check", "forged"),
        lambda: box.write("/task/solution", "forged"),
        lambda: box.upload(tmp_path / "up", "/task/tests"),
        lambda: box.remove("/task/tests", recursive=True),
    ):
        with pytest.raises(dsec.FileError):
            call()
    with pytest.raises(dsec.NotFound):
        box.read("/task/answers/one")
    box.download("/task", tmp_path / "down")
    files = [path for path in (tmp_path / "down").rglob("*") if path.is_file()]
    assert {path.read_text() for path in files} == {"honest\n", ""}


def test_hidden_content_does_not_come_back_through_a_fork(create, task):
    def leaks(box):
        box.run("cp -a /task /copy; mv /task /moved")
        with box.fork(1)[0] as fork:
            return fork.run(f"grep -rl '{SECRET}' /task /copy /moved").stdout

    assert leaks(create(task))
    assert not leaks(create(task, hide=["/task/answers", "/task/solution"]))


def test_a_snapshot_is_an_image_without_guards(create, task):
    box = create(task, hide=["/task/solution", "/new/place"])
    box.snapshot("unguarded-again")
    assert SECRET in create("unguarded-again").run("cat /task/solution").text
    assert create("unguarded-again").run("test -e /new").exit_code == 1


@pytest.mark.parametrize("guard", ["protect", "hide"])
def test_a_missing_path_cannot_be_made(create, task, guard):
    paths = ["/etc/ld.so.preload", "/home/agent/a/b", "/cache/", "/task/solution/below"]
    acts = [
        "echo >/etc/ld.so.preload",
        "rm -rf /home/agent/a; mkdir -p /home/agent/a; echo >/home/agent/a/b",
        "mkdir -p /cache; echo >/cache/file",
        "rm /task/solution && mkdir -p /task/solution/below",
    ]
    free, box = create(task), create(task, **{guard: paths})
    parent = ["stat", "-c", "%u %g %a %Y", "/home/agent"]
    assert box.run(parent).text == "7 8 2750 1000\n"
    assert box.run("stat -c %F /etc/ld.so.preload /cache").text == "regular empty file\ndirectory\n"
    for act in acts:
        assert (free.run(act).exit_code, box.run(act).exit_code) == (0, 1), act


def test_guards_nest(create, task):
    protect = ["/task", "/task/tests", "/task/absent", "/task/answers/one"]
    box = create(task, protect=protect, hide=["/task/answers", "/task/answers/one", "/task/none"])
    assert box.run("ls /task /task/answers | xargs").text == (
        "/task: answers gone solution tests twin /task/answers:\n"
    )
    assert "Read-only" in box.run("touch /task/absent").text


def test_the_whole_image_can_be_protected(create, task):
    box = create(task, protect=["/"], hide=["/task/solution"])
    assert box.run("touch /new /tmp/new /etc/hosts").text.count("Read-only") == 3
    assert box.shell().run("echo a >/dev/shm/f; cat /dev/shm/f /task/solution").text == "a\n"


@pytest.mark.parametrize(
    ("guards", "said"),
    [
        ({"hide": ["/task/.."]}, "whole image"),
        ({"protect": ["/me/status"]}, "/proc"),
        ({"protect": ["/loop"]}, "symlinks"),
        ({"hide": ["/" + "n" * 256]}, "255"),
        ({"protect": ["/a" * 300]}, "256 folders"),
        ({"protect": [f"/{n}" + f"/{'n' * 250}" * 3 for n in range(64)]}, "fewer"),
    ],
)
def test_what_cannot_be_guarded_is_refused(create, task, guards, said):
    with pytest.raises(dsec.InvalidRequest, match=said):
        create(task, **guards)
