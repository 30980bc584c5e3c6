"""The function backend: the part of the contract that needs no state, and what is its own."""

import asyncio
import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nats
import pytest

import dsec
from dsec import function_pool, functions
from tests.cluster import Cluster, until

# Collected here again, they run with this module's `backend`.
from tests.contract.test_commands import (  # noqa: F401
    test_a_bad_request_names_its_fault_and_is_no_step,
    test_a_command_begins_as_under_docker_exec,
    test_a_result_has_both_streams_and_the_exit_code,
    test_a_signal_gives_its_number,
    test_an_argv_is_not_parsed,
    test_an_id_with_other_arguments_is_a_conflict,
    test_bytes_are_the_same_in_the_result_the_stream_and_the_log,
    test_merged_output_is_in_the_order_written,
    test_only_the_shell_parses_shell_text,
    test_output_larger_than_a_message,
    test_stdin_around_the_sizes_at_which_it_travels_differently,
    test_stdin_that_is_never_read_does_no_harm,
    test_steps_count_without_gaps_under_concurrency,
    test_the_cap_just_under_and_just_over,
    test_what_the_workload_could_have_removed_is_a_result,
    test_without_stdin_a_reader_meets_the_end_at_once,
)
from tests.contract.test_forgery import ACTS, FORGER, test_a_command_inherits_nothing_of_ours  # noqa: F401
from tests.contract.test_guards import (  # noqa: F401
    CHANGES,
    SECRET,
    task,
    test_a_missing_path_cannot_be_made,
    test_guards_nest,
    test_the_rest_stays_as_free_as_before,
    test_what_cannot_be_guarded_is_refused,
)
from tests.contract.test_limits import (  # noqa: F401
    test_cpus,
    test_nproc_is_the_sandboxes,
    test_only_running_out_of_memory_is_out_of_memory,
    test_pids,
)

MIB = 1 << 20
UUID = "cat /proc/sys/kernel/random/uuid"
LITTER = """
import ctypes, os, socket, subprocess
libc = ctypes.CDLL(None)
for path in ("/left", "/tmp/left", "/dev/shm/left", "/dev/left"):
    open(path, "w").close()
os.remove("/etc/issue")
print(file=open("/etc/hostname", "a"))
libc.shmget(7, 4096, 0o1600)
libc.mq_open(b"/left", os.O_CREAT, 0o600, None)
server = socket.create_server(("127.0.0.1", 7000))
client = socket.create_connection(("127.0.0.1", 7000))
server.accept()[0].close()
client.close()
subprocess.Popen(["sleep", "900"], pass_fds=[server.fileno()], start_new_session=True)
"""
LOOK = """
import ctypes, glob, os
libc = ctypes.CDLL(None)
def lines(path): return open(path).readlines()
found = {
    **{path: os.path.exists(path) for path in ("/left", "/tmp/left", "/dev/shm/left", "/dev/left")},
    "deletion": not os.path.exists("/etc/issue"),
    "hostname": lines("/etc/hostname") != ["function\\n"],
    "shm": libc.shmget(7, 0, 0) >= 0,
    "queue": libc.mq_open(b"/left", 0) >= 0,
    "listener": any(line.split()[3] == "0A" for line in lines("/proc/net/tcp")),
    "time_wait": any(line.split()[3] == "06" for line in lines("/proc/net/tcp")),
    "process": ["sleep\\n"] in map(lines, glob.glob("/proc/[0-9]*/comm")),
}
print(*(name for name in found if found[name]))
"""


@pytest.fixture
def backend():
    return "function"


def cells(cluster):
    records = (json.loads(path.read_text()) for path in cluster.home.glob("**/cgroups.json"))
    folders = (Path(folder) for record in records for folder in record["folders"].values())
    return {path.name for folder in folders for path in folder.glob("sandbox-cell-*")}


def test_no_call_sees_what_an_earlier_one_left(client):
    assert len(client.call("python", ["python3", "-c", LITTER + LOOK]).stdout.split()) == 11
    for _ in range(5):  # more than the pool has moulds
        assert client.call("python", ["python3", "-c", LOOK + LITTER]).text == "\n"


def test_files_go_in_and_come_out(client):
    files = {"run": "#!/bin/sh\ncat a/b /etc/c >out; : >empty", "a/b": b"\xff\0", "/etc/c": "é"}
    outputs = ["out", "empty", "/etc/c", "a", "gone", "/dev/zero", "\udcff"]
    result = client.call("busybox", ["./run"], files=files, outputs=outputs, cwd="/new/work")
    assert result.files == {"out": b"\xff\0\xc3\xa9", "empty": b"", "/etc/c": b"\xc3\xa9"}
    assert result.missing == {
        "a": "EISDIR",
        "gone": "ENOENT",
        "/dev/zero": "EINVAL",
        "\udcff": "ENOENT",
    }


@pytest.mark.parametrize(
    ("files", "user"),
    [
        ({"a": b"\xff\0", "/tmp/b/c": "", "./a": "again"}, None),
        ({"/tmp/b/c": "own"}, "7:8"),
        ({"/etc/passwd": "new:x:9:9::/:/bin/sh\n"}, None),
        ({"a": "", "a/b": ""}, None),
        ({"/dev/null": ""}, None),
        ({"a": ""}, "7"),
        ({"a": ""}, "nobody-here"),
    ],
)
def test_a_commands_own_process_writes_small_files_as_an_applet_would(client, files, user):
    look = "cat a /tmp/b/c; stat -c '%a %u %g %s' a /tmp/b /tmp/b/c; id; ls /proc/$$/fd; echo $HOME"

    def outcome(**options):
        try:
            result = client.call("busybox", ["ash", "-c", look], files=files, user=user, **options)
        except dsec.Error as error:
            return type(error), error.reason
        return result.exit_code, result.stdout, result.stderr

    assert outcome() == outcome(cwd="/")  # with which applets write them


def test_a_calls_user_owns_a_new_working_folder_that_its_first_file_is_in(client):
    with client.create("busybox", backend="function", workdir="/tmp/new", user="7") as box:
        assert box.run("stat -c %u . a", files={"/tmp/new/a": ""}).text == "7\n7\n"


def test_files_around_the_sizes_at_which_they_travel_differently(client):
    sizes = (0, 65_536, 65_537, MIB + 1, 9 * MIB)
    files = {str(size): random.Random(size).randbytes(size) for size in sizes}
    assert client.call("busybox", "true", files=files, outputs=[*files]).files == files


def test_outputs_are_bounded_together(client):
    script = "printf 1234 >a; truncate -s 1000G b; printf 123456 >c; printf 1 >d"
    result = client.call("busybox", script, outputs=[*"abcd"], max_files_bytes=10)
    assert result.files == {"a": b"1234", "c": b"123456"}
    assert result.missing == {"b": "EFBIG", "d": "EFBIG"}


def test_a_timeout_still_gives_the_output_and_the_files(client):
    script = "echo go | tee out; trap '' TERM; f() { f | f & }; f 2>&-; while :; do :; done"
    result = client.call("busybox", script, outputs=["out"], timeout=0.5, pids=32, cpus=0.5)
    assert (result.outcome, result.stdout, result.files) == ("timed_out", b"go\n", {"out": b"go\n"})


@pytest.mark.parametrize("limit", [{"disk_mb": 16}, {"memory_mb": 32}])
def test_files_fill_the_disk_or_half_of_the_memory(client, limit):
    fill = "dd if=/dev/zero of=/f bs=1M count={}"
    assert client.call("busybox", fill.format(15), **limit).exit_code == 0
    assert "No space" in client.call("busybox", fill.format(17), **limit).text


def test_a_file_that_cannot_be_written_is_an_error_that_names_it(client):
    with pytest.raises(dsec.PermissionDenied, match="/etc/new"):
        client.call("busybox", "true", files={"/etc/new": ""}, user="1234")
    with pytest.raises(dsec.DiskFull, match="big"):
        client.call("busybox", "true", files={"big": bytes(9 * MIB)}, disk_mb=8)


def test_root_cannot_change_or_read_a_guarded_path(client, task):  # noqa: F811
    for act in CHANGES:
        assert client.call(task, act).exit_code == 0, act
        assert client.call(task, act, protect=["/task/tests"]).exit_code != 0, act
    for hide, seen in (([], f"{SECRET}\n"), (["/task/solution"], "")):
        result = client.call(task, "cat /task/solution", outputs=["/task/solution"], hide=hide)
        assert result.text == result.files["/task/solution"].decode() == seen


def test_the_init_is_out_of_reach(client):
    def succeeded(pid):
        script = f"sleep 900 & python acts {pid}"
        return client.call("python", script, files={"acts": ACTS}).stdout.split()

    assert (len(succeeded("$!")), succeeded("1")) == (10, [])


def test_a_replaced_shell_chooses_only_its_exit_code_and_output(client):
    for text, outcome in (("exit 137", "exited"), ("sleep 900", "timed_out")):
        files = {"/usr/bin/bash": FORGER + text}
        assert client.call("python", "true", files=files, timeout=0.5).outcome == outcome


def test_secrets_reach_the_call_and_not_the_log(client):
    secret = "hunter2-hunter2"
    options = {"secrets": {"KEY": secret}, "job": "fn-secrets"}
    script = "echo $KEY | tee out; cat in"
    result = client.call("busybox", script, files={"in": secret}, outputs=["out"], **options)
    assert (result.text, result.files) == (f"{secret}\n{secret}", {"out": f"{secret}\n".encode()})
    with pytest.raises(dsec.InvalidRequest, match="holds a secret"):
        client.call("busybox", "true", outputs=[secret], **options)
    [step] = client.list(job="fn-secrets")[0].steps()
    for kept in (step.action.files["in"], step.result.files["out"], step.result.stdout):
        assert set(kept.data.split()) == {b"*" * len(secret)}


def test_what_needs_state_or_a_network_is_refused(client, box):
    for act in (
        lambda: box.write("/f", ""),
        lambda: box.read("/etc/passwd"),
        lambda: box.start("true"),
        lambda: box.shell().run("true"),
        lambda: box.snapshot("never"),
        lambda: box.fork(1),
        lambda: box.set_network("open"),
    ):
        with pytest.raises(dsec.InvalidRequest, match="stateless"):
            act()
    assert box.run("true").step == 1
    with pytest.raises(dsec.InvalidRequest, match="no network"):
        client.create("busybox", backend="function", network=["example.invalid"])
    with client.create("busybox") as container, pytest.raises(dsec.InvalidRequest, match="write"):
        container.run("true", files={"a": ""})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"backend": "container"}, "backend"),
        ({"network": "open"}, "container backend"),
        ({"files": ["a"]}, "files"),
        ({"files": {"a": 1}}, "files"),
        ({"memory_mb": 1}, "memory_mb"),
        ({"outputs": "out"}, "list"),
        ({"outputs": ["a"] * 33}, "outputs"),
        ({"files": dict.fromkeys(map(str, range(65)), "")}, "files"),
        ({"files": {"": ""}}, "files"),
    ],
)
def test_a_bad_call_names_its_fault(client, options, named):
    with pytest.raises(dsec.InvalidRequest, match=named):
        client.call("busybox", "true", **options)


def test_calls_share_a_few_sandboxes_and_are_accounted_for(cluster, client):
    with dsec.Client(cluster.url) as caller, ThreadPoolExecutor(4) as threads:
        with pytest.raises(dsec.NotFound, match="no-such-image"):
            caller.call("no-such-image", "true")
        results = [*threads.map(lambda n: caller.call("busybox", f"echo {n}", job="fn"), range(40))]
    assert [result.text for result in results] == [f"{n}\n" for n in range(40)]
    rows = client.sql(
        """select state, any_value(s.cpu_seconds) as whole, sum(c.cpu_seconds) as parts,
        count(*) as calls from sandboxes s join commands c using (serial)
        where job = 'fn' and backend = 'function' group by serial, state"""
    )
    assert (len(rows) <= 4, sum(row["calls"] for row in rows)) == (True, 40)
    for row in rows:
        assert row["state"] == "ended"
        assert 0 < row["parts"] == pytest.approx(row["whole"], abs=1e-4)


def test_calls_take_turns_within_a_quota(client):
    with dsec.Client(client.create_project("fn-one", sandboxes=1)) as caller:
        with ThreadPoolExecutor(6) as threads:
            results = list(threads.map(lambda _: caller.call("busybox", "true"), range(12)))
        assert sorted(result.step for result in results) == list(range(1, 13))
    client.remove_project("fn-one")


async def test_shapes_give_way_to_each_other_at_a_quota(client, monkeypatch):
    monkeypatch.setattr(
        functions, "_MAINTENANCE_SECONDS", 900
    )  # so that none is stopped for its idleness
    async with dsec.AsyncClient(client.create_project("fn-shapes", sandboxes=1)) as caller:

        async def call(**options):
            return (await caller.call("busybox", "echo a", start_timeout=20, **options)).text

        async def keep_busy():
            while not done:
                assert await call() == "a\n"

        assert [await call(pids=64), await call(id="own"), await call()] == ["a\n"] * 3
        done, busy = False, asyncio.gather(keep_busy(), keep_busy())
        assert await call(pids=64) == "a\n"
        done = True
        await busy
    assert client.get_project("fn-shapes").held.sandboxes == 0
    client.remove_project("fn-shapes")


def test_a_repeated_call_gives_its_long_output_and_files_again(client):
    command = "seq 40000; seq 30000 > out"
    first, again = (client.call("busybox", command, outputs=["out"], id="long") for _ in range(2))
    assert len(first.files["out"]) > 64 << 10
    assert again == first


def test_a_jobs_credential_calls_in_its_job_only(client):
    data = random.Random(1).randbytes(100_000)
    with dsec.Client(client.issue_credential("fn-worker", job="fn-worker")) as worker:
        assert worker.call("busybox", "true", files={"a": data}, outputs=["a"]).files == {"a": data}
        assert len(client.list(job="fn-worker")) == 1
        with pytest.raises(dsec.Unauthorized, match="job"):
            worker.call("busybox", "true", job="other")
    client.revoke_credential("fn-worker")


def test_a_function_grades_by_exit_code_and_is_not_graded(client, box):
    with client.create("busybox") as agent:
        agent.write("/answer", "42")
        assert agent.grade("grep 42 /answer", backend="function").reward == 1
        with pytest.raises(dsec.InvalidRequest, match="reward_file"):
            agent.grade("true", backend="function", reward_file="/reward")
    with pytest.raises(dsec.InvalidRequest, match="no `grade`"):
        box.grade("true")


def test_an_id_runs_once_for_any_client(cluster, client):
    with ThreadPoolExecutor(3) as threads:
        results = set(threads.map(lambda _: client.call("busybox", UUID, id="fn-once"), range(3)))
    with dsec.Client(cluster.url) as later:
        assert {later.call("busybox", UUID, id="fn-once")} == results
        with pytest.raises(dsec.Conflict, match="fn-once"):
            later.call("busybox", UUID, id="fn-once", files={"other": ""})


def test_the_label_of_a_call_with_an_id_cannot_confirm_its_password(client):
    def call(password, command="true"):
        return client.call("busybox", command, env={"PGPASSWORD": password}, id="fn-password")

    assert call("hunter22") == call("hunter23")  # so the log has the same label for both
    with pytest.raises(dsec.Conflict, match="other arguments"):
        call("hunter22", "false")


def test_a_sandbox_is_replaced_when_it_ends_or_its_image_changes(client, monkeypatch):
    monkeypatch.setattr(function_pool, "NAME_SECONDS", 0)
    with client.create("busybox") as maker:
        for version in "12":
            maker.write("/version", version)
            maker.snapshot("fn-moving")
            assert client.call("fn-moving", "cat /version", job="fn-moving").text == version
    client.job("fn-moving").stop()
    assert client.call("fn-moving", "cat /version", job="fn-moving").step == 1


def test_a_call_is_paused_and_ended_with_its_sandbox(client, box):
    box.pause()
    assert box.run("echo woken").text == "woken\n"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(box.run, "sleep 900", stdin=bytes(MIB))  # so it is logged at once
        until(lambda: len(box.steps()) == 2)
        assert box.pause().state == "paused"
        assert box.stop().end_reason == "stopped"
        assert isinstance(running.exception(), dsec.SandboxEnded)
    assert client.call("busybox", "echo next").text == "next\n"


async def test_a_cancelled_call_and_an_unused_sandbox_are_stopped(cluster):
    async with dsec.AsyncClient(cluster.url) as client:

        async def live():
            return await client.list(job="fn-cancel")

        slow = client.call("busybox", "sleep 900", stdin=bytes(MIB), job="fn-cancel")
        running = asyncio.create_task(slow)
        while not ((found := await live()) and await found[0].steps()):
            assert not running.done()
        await client.call("busybox", "true", job="fn-cancel")
        assert len(await live()) == 2
        running.cancel()
        for each in client._functions._pools.values():
            each.maintain(unused_for=0)
        async with asyncio.timeout(30):
            while await live():
                pass


def test_a_restart_repeats_no_call_and_leaves_no_cell():
    with Cluster() as own, dsec.Client(own.url) as client, ThreadPoolExecutor() as threads:
        box = client.create("busybox", backend="function")
        first = box.run(UUID, id="first")
        running = threads.submit(box.run, "sleep 900", stdin=bytes(MIB))
        until(lambda: len(box.steps()) == 2)
        before = until(lambda: cells(own))
        own.kill("node")
        assert isinstance(running.exception(), dsec.OutcomeUnknown)
        assert not cells(own) & before
        assert (box.run(UUID, id="first"), box.run("true").step) == (first, 3)
        box.stop()
        [row] = client.sql("select cpu_seconds from sandboxes")
        assert row["cpu_seconds"] > first.cpu_seconds
        own.down()
        assert not cells(own)


def test_a_plain_client_makes_a_call_with_json(cluster):
    async def call():
        bus = await nats.connect(cluster.url)

        async def ask(subject, **body):
            return json.loads((await bus.request(subject, json.dumps(body).encode(), 30)).data)

        made = await ask("dsec.sandbox.create", image="busybox", backend="function")
        run = {"command": "tr a-z A-Z <in >out", "files": {"in": "aGk="}, "outputs": ["out"]}
        reply = await ask(f"dsec.node.{made['node']}.run", sandbox=made["id"], wait=25, **run)
        await ask("dsec.sandbox.stop", id=made["id"])
        await bus.close()
        return reply["result"]

    assert base64.b64decode(asyncio.run(call())["files"]["out"]["data"]) == b"HI"


def test_the_command_line(cluster, tmp_path):
    (tmp_path / "in").write_text("file ")
    flags = ("-i", "-f", tmp_path / "in", "-o", f"out={tmp_path}/back", "-o", "gone")
    command = ("sh", "-c", "cat in - | tee out; exit 3")
    done = cluster.dsec("call", "busybox", *flags, "--", *command, input="stdin", check=False)
    assert (done.returncode, done.stdout) == (3, "file stdin")
    assert (tmp_path / "back").read_text() == "file stdin"
    assert "gone: ENOENT" in done.stderr


def test_dsec_run_takes_the_backend(cluster):
    command = ("sh", "-c", "cat; head -c 2000000 /dev/zero; exit 3")
    flags = ("-i", "--backend", "function")
    done = cluster.dsec("run", *flags, "busybox", "--", *command, input="in", check=False)
    assert (done.returncode, done.stdout) == (3, "in" + "\0" * 2_000_000)
