"""Each kind of call, through whichever version of the Python SDK is on the path."""

import asyncio
import urllib.request

import e2b
import pytest
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, Template


def blocking(name):
    with Sandbox.create(name, metadata={"sdk a": name}, envs={"A": "b"}) as sandbox:
        commands, files = sandbox.commands, sandbox.files
        assert commands.run("echo $USER $A; wget -qO- localhost:8000").stdout == "user b\npage"
        with pytest.raises(e2b.CommandExitException):
            commands.run("exit 3")
        with pytest.raises(e2b.TimeoutException):
            commands.run("sleep 100", timeout=0.2)
        assert len(commands.run("head -c 5000000 /dev/zero").stdout) == 5_000_000
        head = commands.run("head -n 1", background=True, stdin=True)
        assert head.pid in [each.pid for each in commands.list()]
        commands.send_stdin(head.pid, "line\n")
        assert (head.wait().stdout, commands.kill(head.pid)) == ("line\n", False)

        terminal, shown = sandbox.pty.create(PtySize(rows=9, cols=40)), []
        sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=shown.append)
        assert b"9 40" in b"".join(shown)

        watcher = files.watch_dir("/tmp")
        files.write_files([{"path": "/tmp/a", "data": "one"}, {"path": "/tmp/b/c", "data": ""}])
        files.rename("/tmp/a", "/tmp/d")
        commands.run("ln -s d /tmp/e")
        assert [each.name for each in files.list("/tmp", depth=2)] == ["b", "c", "d", "e"]
        assert watcher.get_new_events()[0].name == "a"
        with urllib.request.urlopen(sandbox.download_url("/tmp/d")) as answer:
            assert answer.read() == b"one"
        with pytest.raises(e2b.NotFoundException):
            files.read("/tmp/a")

        sandbox.pause()
        [listed] = Sandbox.list(SandboxQuery(metadata={"sdk a": name})).next_items()
        assert (listed.sandbox_id, listed.state.value) == (sandbox.sandbox_id, "paused")
        Sandbox.connect(sandbox.sandbox_id).set_timeout(60)
        assert (sandbox.is_running(), len(sandbox.get_metrics())) == (True, 1)
        assert sandbox.get_info().metadata == {"sdk a": name}
    assert not sandbox.is_running()


async def asynchronous(name):
    async with await AsyncSandbox.create(name) as sandbox:
        seen = asyncio.Queue()
        await sandbox.files.watch_dir("/tmp", seen.put_nowait)
        assert (await sandbox.commands.run("echo a | tee /tmp/a")).stdout == "a\n"
        assert (await seen.get()).name == "a"


if __name__ == "__main__":
    site = Template(file_context_path=".").from_image("busybox").copy("index.html", "www/")
    Template.build(site.set_start_cmd("httpd -f -p 8000 -h www", e2b.wait_for_port(8000)), "tour")
    blocking("tour")
    asyncio.run(asynchronous("tour"))
