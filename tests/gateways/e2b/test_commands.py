import hashlib

import e2b
import pytest
from e2b import AsyncSandbox, PtySize

from tests.cluster import until


def test_a_command_has_its_user_directory_variables_and_exit_code(sandbox):
    run = sandbox.commands.run
    assert run("echo $USER $PWD $A; cat", user="root", envs={"A": "b"}).stdout == "root /root b\n"
    assert [run("pwd", cwd=it).stdout for it in ("~", "..")] == ["/home/user\n", "/home\n"]
    with pytest.raises(e2b.CommandExitException) as failed:
        run("echo out; echo err >&2; exit 137")
    ended = failed.value
    assert (ended.exit_code, ended.error) == (137, "exit status 137")
    assert (ended.stdout, ended.stderr) == ("out\n", "err\n")
    for folder in ("/absent", "/etc/passwd"):
        with pytest.raises(e2b.InvalidArgumentException, match=f"cwd '{folder}' does not exist"):
            run("true", cwd=folder)
    with pytest.raises(e2b.AuthenticationException, match="invalid username"):
        run("true", user="absent")
    run("echo late:x:7:7::/tmp:/bin/sh >>/etc/passwd", user="root")
    assert run("pwd", user="late").stdout == "/tmp\n"


def test_all_of_a_long_output_arrives(sandbox):
    result = sandbox.commands.run("seq 100000 >a; for n in $(seq 35); do cat a; done; cat a >&2")
    lines = "".join(f"{n}\n" for n in range(1, 100_001))
    digests = [hashlib.sha256(it.encode()).digest() for it in (result.stdout, lines * 35)]
    assert (digests[0], result.stderr == lines) == (digests[1], True)


def test_a_timeout_raises_and_ends_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 100", timeout=0.2)
    until(lambda: not sandbox.commands.list())


def test_a_background_command_is_listed_takes_input_and_can_be_found_again(sandbox):
    commands = sandbox.commands
    started = commands.run("echo $$ >pid; cat", background=True, stdin=True, envs={"A": "b"})
    started.disconnect()
    [listed] = commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (
        started.pid,
        "echo $$ >pid; cat",
        {"A": "b"},
    )
    again = commands.connect(started.pid)
    commands.send_stdin(started.pid, "one ")
    commands.stream_input(started.pid, ["two ", b"three"])
    commands.close_stdin(started.pid)
    assert (again.wait().stdout, int(sandbox.files.read("pid"))) == ("one two three", started.pid)
    with pytest.raises(e2b.NotFoundException):
        commands.connect(started.pid)

    sleeping = commands.run("sleep 100", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="stdin"):
        sleeping.send_stdin("text")
    assert (sleeping.kill(), commands.list(), sleeping.kill()) == (True, [], False)
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeping.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")


def test_a_command_that_nobody_follows_does_not_stall(sandbox):
    script = "read go; head -c 5000000 /dev/zero; touch done"
    started = sandbox.commands.run(script, background=True, stdin=True)
    started.disconnect()
    started.send_stdin("\n")
    until(lambda: sandbox.files.exists("done"))


def test_a_terminal_takes_keys_and_a_new_size(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=10, cols=50)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=11, cols=51))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; echo $TERM; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"11 51\r\nxterm-256color\r\n" in b"".join(shown)


async def test_the_async_sdk_streams_output(small, pointed):
    async with await AsyncSandbox.create(small, allow_internet_access=False) as sandbox:
        seen = []
        await sandbox.files.write("a", "text")
        started = await sandbox.commands.run(
            "cat a -", background=True, stdin=True, on_stdout=seen.append
        )
        await started.send_stdin(" more")
        await started.close_stdin()
        assert ((await started.wait()).stdout, "".join(seen)) == ("text more", "text more")
