"""Exec, attach, logs and archives, through docker-py and on raw connections."""

import io
import json
import socket
import tarfile
import time
from contextlib import closing

import docker
import pytest
from docker.utils.socket import frames_iter

from tests.cluster import until
from tests.gateways.gateway import gateway

ATTACH = {"stdin": 1, "stdout": 1, "stream": 1}


@pytest.fixture
def box(engine):
    container = engine.containers.run("busybox", ["sleep", "1000"], detach=True)
    yield container
    container.remove(force=True)


def read_until(stream, text):
    seen = b""
    while text not in seen:
        data = stream.recv(4096)
        assert data, seen
        seen += data
    return seen


def drained(stream):
    return b"".join(data for _, data in frames_iter(stream, tty=False))


def test_an_exec_is_one_step_with_its_output_and_its_exit_code(box, client):
    script = "echo $A $PWD $(id -u); echo bad >&2; exit 3"
    options = {"environment": {"A": "b=c"}, "workdir": "/tmp", "user": "7", "demux": True}
    assert box.exec_run(["sh", "-c", script], **options) == (3, (b"b=c /tmp 7\n", b"bad\n"))
    (step,) = [each for each in client.get(box.id).steps() if len(each.id) == 64]
    assert (step.result.stdout.data, step.result.exit_code) == (b"b=c /tmp 7\n", 3)
    assert [box.exec_run(name).exit_code for name in ("absent", "sh -c absent")] == [126, 127]
    assert box.exec_run("echo hi", stdout=False) == (0, b"")
    assert box.exec_run("tty", tty=True).output.startswith(b"/dev/pts/")
    assert box.exec_run("head -c 20000000 /dev/zero").output == bytes(20_000_000)


def test_a_client_that_reads_late_gets_the_head_alone_and_then_all_output(box, engine, docker_host):
    for upgrade, status in ("Connection: Upgrade\r\nUpgrade: tcp\r\n", b"101"), ("", b"200"):
        id = engine.api.exec_create(box.id, "echo hi")["Id"]
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect(docker_host.removeprefix("unix://"))
            request = f"POST /exec/{id}/start HTTP/1.1\r\nHost: h\r\n{upgrade}Content-Length: 2"
            stream.sendall(f"{request}\r\n\r\n{{}}".encode())
            until(lambda id=id: engine.api.exec_inspect(id)["ExitCode"] == 0)
            head = stream.recv(8192)
            assert (head.split()[1], head[-4:]) == (status, b"\r\n\r\n")
            assert drained(stream) == b"hi\n"
        with pytest.raises(docker.errors.APIError, match="already run"):
            engine.api.exec_start(id)


def test_input_may_end_before_the_output(box):
    with closing(box.exec_run("wc -c", stdin=True, socket=True).output) as stream:
        stream._sock.sendall(bytes(3_000_000))
        stream._sock.shutdown(socket.SHUT_WR)
        assert drained(stream) == b"3000000\n"


def test_output_ends_without_an_error_while_input_still_comes(box):
    with closing(box.exec_run("head -c 1", stdin=True, socket=True).output) as stream:
        with pytest.raises(BrokenPipeError):
            stream._sock.sendall(b"y" * 100_000_000)
        assert drained(stream) == b"y"


def test_a_terminal_is_resized_and_detached_from_and_its_pid_can_be_killed(box, engine):
    id = engine.api.exec_create(box.id, "sh", stdin=True, tty=True)["Id"]
    with closing(engine.api.exec_start(id, tty=True, socket=True)) as stream:
        engine.api.exec_resize(id, height=31, width=97)
        stream._sock.sendall(b"stty size\n")
        read_until(stream._sock, b"31 97")
        stream._sock.sendall(b"\x10\x11")
        stream.read()
    found = engine.api.exec_inspect(id)
    assert (found["Running"], engine.api.inspect_container(box.id)["ExecIDs"]) == (True, [id])
    assert box.exec_run(f"kill -9 {found['Pid']}").exit_code == 0
    until(lambda: engine.api.exec_inspect(id)["ExitCode"] == 137)


@pytest.mark.slow
def test_a_command_outlives_its_client_and_its_gateway(cluster):
    quick = "head -c 5000000 /dev/zero; exit 4"
    waiting = f"until [ -e /go ]; do sleep 0.01; done; {quick}"
    with gateway(cluster, "--job=execs", image=None) as first:
        api = docker.APIClient(first.variables["DOCKER_HOST"], version="1.45")
        api.start(container := api.create_container("busybox", "sleep 1000"))
        ids = [api.exec_create(container, ["sh", "-c", s]) for s in (quick, waiting)]
        for id in ids:
            api.exec_start(id, stream=True).close()
        until(lambda: api.exec_inspect(ids[0])["ExitCode"] == 4)
        api.close()
    with gateway(cluster, "--job=execs", image=None) as second:
        api = docker.APIClient(second.variables["DOCKER_HOST"], version="1.45")
        assert [api.exec_inspect(id)["ExitCode"] for id in ids] == [4, None]
        api.exec_start(api.exec_create(container, "touch /go"), detach=True)
        until(lambda: api.exec_inspect(ids[1])["ExitCode"] == 4)
        api.remove_container(container, force=True)
        with pytest.raises(docker.errors.NotFound, match="No such exec"):
            api.exec_inspect(ids[0])
        api.close()


def test_an_attach_before_the_start_gets_all_and_gives_the_input(engine):
    script = "wc -c; head -c 3000000 /dev/zero"
    container = engine.containers.create(
        "busybox", ["sh", "-c", script], stdin_open=True, auto_remove=True
    )
    with closing(container.attach_socket(params=ATTACH)) as stream:
        stream._sock.sendall(b"four")
        stream._sock.shutdown(socket.SHUT_WR)
        container.start()
        assert drained(stream) == b"4\n" + bytes(3_000_000)


def test_a_shell_on_a_terminal_outlives_its_attaches(engine):
    container = engine.containers.run("busybox", "sh", tty=True, stdin_open=True, detach=True)
    container.resize(33, 99)
    for line, answer in (b"n=6; stty size\n", b"33 99"), (b"echo $((n * 7))\n", b"42"):
        with closing(container.attach_socket(params=ATTACH)) as stream:
            stream._sock.sendall(line)
            seen = read_until(stream._sock, answer)
            stream._sock.shutdown(socket.SHUT_RDWR)
    assert b"33 99" not in seen
    assert b"33 99\r\n" in container.logs()
    container.remove(force=True)


def test_logs_have_every_run_in_order_with_times(engine):
    script = "echo e >&2; until [ -e /go ]; do sleep 0.01; done; seq 20000; "
    script += "head -c 2000000 /dev/zero; echo; echo last; printf end"
    container = engine.containers.run("busybox", ["sh", "-c", script], detach=True)
    followed = container.logs(stream=True, follow=True)
    assert next(followed) == b"e\n"
    between = time.time()
    container.exec_run("touch /go", detach=True)
    numbers = "".join(f"{n + 1}\n" for n in range(20_000)).encode()
    rest = numbers + bytes(2_000_000) + b"\nlast\nend"
    assert b"".join(followed) == rest
    assert container.logs(until=between) == container.logs(stdout=False) == b"e\n"
    assert container.logs(since=between, stdout=False) == b""
    container.start()
    container.wait()
    assert container.logs(stdout=False) == b"e\ne\n"
    stamp, line = container.logs(tail=2, timestamps=True).split(b"\n")[0].split()
    assert (stamp[:4].isdigit(), stamp[-1:], line) == (True, b"Z", b"last")
    container.remove()


@pytest.mark.slow
def test_an_attach_gets_more_than_the_logs_keep_and_the_logs_say_so(engine):
    script = "echo ready; read x; head -c 300000000 /dev/zero"
    container = engine.containers.create("busybox", ["sh", "-c", script], stdin_open=True)
    with closing(container.attach_socket(params=ATTACH)) as stream:
        container.start()
        stream._sock.sendall(b"\n")
        assert sum(len(data) for _, data in frames_iter(stream, tty=False)) == 300_000_006
    assert b"[dsec: 232,891,142 bytes of stdout were dropped here" in container.logs()
    container.remove()


def listed(chunks):
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        return {each.name: (each.type, each.uid, each.mode, each.linkname) for each in archive}


def test_archives_go_into_and_out_of_a_container_that_is_not_running(engine):
    container, sent = engine.containers.create("busybox", "true", user="5:6"), io.BytesIO()
    members = {
        "d": (tarfile.DIRTYPE, 1, 0o700, ""),
        "d/f": (tarfile.REGTYPE, 2, 0o4755, ""),
        "d/hard": (tarfile.LNKTYPE, 2, 0o4755, "d/f"),
        "d/soft": (tarfile.SYMTYPE, 3, 0o777, "../d/f"),
    }
    with tarfile.open(fileobj=sent, mode="w:gz") as archive:
        for name, fields in members.items():
            header = tarfile.TarInfo(name)
            header.type, header.uid, header.mode, header.linkname = fields
            archive.addfile(header)
    assert container.put_archive("/tmp", sent.getvalue())
    chunks, stat = container.get_archive("/tmp/d")
    assert (listed(chunks), stat["name"], stat["mode"]) == (members, "d", 1 << 31 | 0o700)
    chunks, stat = container.get_archive("tmp/d/soft")
    assert (listed(chunks), stat["linkTarget"]) == ({"soft": members["d/soft"]}, "/tmp/d/f")
    exported = listed(container.export())
    assert exported["tmp/d/f"] == members["d/f"]
    assert [name for name in exported if name.startswith("proc")] == ["proc"]

    url = engine.api._url("/containers/{}/archive", container.id)
    engine.api.put(url, sent.getvalue(), params={"path": "/", "copyUIDGID": 1}).raise_for_status()
    assert {each[1] for each in listed(container.get_archive("/d")[0]).values()} == {5}
    for path, data, status in ("/no", b"", 404), ("/d/f", b"", 400), ("/", b"x" * 600, 400):
        answer = engine.api.put(url, data, params={"path": path})
        assert (answer.status_code, [*json.loads(answer.content)]) == (status, ["message"])
    container.remove()


@pytest.mark.slow
def test_a_gigabyte_passes_in_bounded_memory(cluster):
    def peak_mb():
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) >> 10 for line in status if "VmHWM" in line)

    with gateway(cluster, "--job=large", image=None) as process:
        engine = docker.DockerClient(process.variables["DOCKER_HOST"], version="1.45")
        box, before = engine.containers.run("busybox", "sleep 1000", detach=True), peak_mb()
        box.exec_run("truncate -s 1G /large")
        assert box.put_archive("/tmp", box.get_archive("/large")[0])
        assert sum(map(len, box.exec_run("cat /tmp/large", stream=True).output)) == 1 << 30
        assert peak_mb() - before < 100
        box.remove(force=True)
        engine.close()


def test_a_failed_exec_that_is_not_inspected_fails_the_next_call_once(box, engine, client):
    """Another reader takes the output's end while the gateway waits for its client."""
    script = "head -c 30000000 /dev/zero; read x"
    id = engine.api.exec_create(box.id, ["sh", "-c", script], stdin=True)["Id"]
    with closing(engine.api.exec_start(id, socket=True)) as stream:
        process = client.get(box.id).process(id)
        until(lambda: process.output_sizes()[0] == 30_000_000)
        process.output_sizes()
        process.close_stdin()
        process.exit_code()
        assert [kind for kind, _ in frames_iter(stream, tty=False)][-1] == 3
    with pytest.raises(docker.errors.APIError, match=f"500 .*{id} is not complete"):
        box.exec_run("true")
    assert box.exec_run("true").exit_code == 0
    with pytest.raises(docker.errors.APIError, match="has no result: another reader"):
        engine.api.exec_inspect(id)


def test_a_sandbox_that_ends_gives_an_exec_an_error_and_no_exit_code(engine, client):
    box = engine.containers.run("busybox", "sleep 1000", detach=True)
    id = engine.api.exec_create(box.id, "sleep 1000")["Id"]
    with closing(engine.api.exec_start(id, socket=True)) as stream:
        client.get(box.id).stop()
        assert {kind for kind, _ in frames_iter(stream, tty=False)} == {3}
    with pytest.raises(docker.errors.APIError):
        engine.api.exec_inspect(id)
