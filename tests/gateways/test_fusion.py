"""`/run_code` on real sandboxes."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

import dsec
from dsec_events.api.wire import new_id
from dsec_gateways import server
from dsec_gateways.sandbox_fusion import api
from dsec_gateways.sandbox_fusion.runner import Runner
from tests.gateways.gateway import ending, gateway, run_code, send
from tests.waiting import until

TOKEN = "a-token-of-this-test"
COMPILER = "#!/bin/sh\nsh dsec_code.cpp >test && chmod +x test\n"
"""Stands in for g++: the source is a script that prints the program."""


@pytest.fixture(scope="module")
def project(cluster):
    with dsec.Client(cluster.url) as root:
        url = root.create_project(name := f"gateway-{new_id()}")
        with dsec.Client(url) as own:
            own.url = url
            yield own
        root.remove_project(name)


@pytest.fixture(scope="module")
def url(cluster, project):
    with project.create("busybox") as sandbox:
        sandbox.write("/bin/g++", COMPILER, mode=0o755)
        sandbox.snapshot("compiler")
    env = {"DSEC_URL": project.url, "DSEC_GATEWAY_TOKEN": TOKEN}
    with gateway(cluster, "--code-image", "cpp=compiler", "--job", "judge", env=env) as process:
        yield process.url


def encoded(data):
    return base64.b64encode(data).decode()


def test_a_run_gets_its_input_returns_its_files_and_is_in_the_history(url, project):
    code = """
import main, os, sys
print(int(input()) * main.FACTOR, sorted(set(os.listdir()) & {"null", "IGNORE_THIS_FILE"}))
sys.stderr.buffer.write(b"\\xff")
open("/tmp/out", "wb").write(open("it's a/$b", "rb").read()[::-1])
"""
    files = {"main.py": encoded(b"FACTOR = 7"), "it's a/$b": encoded(b"\0\xff"), "null": None}
    files["IGNORE_THIS_FILE"] = ""
    fetch_files = ["/tmp/out", "main.py", "absent", "it's a"]
    answer = run_code(url, code, stdin="6", files=files, fetch_files=fetch_files)
    sandbox = answer.pop("executor_pod_name")
    assert answer["run_result"].pop("execution_time") > 0
    assert answer == {
        "status": "Success",
        "message": "",
        "compile_result": None,
        "run_result": {"status": "Finished", "return_code": 0, "stdout": "42 []\n", "stderr": "�"},
        "files": {"/tmp/out": encoded(b"\xff\0"), "main.py": files["main.py"]},
    }
    assert "python3" in project.get(sandbox).steps()[-1].action.command[-1]
    rows = project.sql(
        "select job, call_labels['language'] as language from commands c"
        f" join sandboxes using (serial) where c.sandbox_id = '{sandbox}'"
    )
    assert rows[0] == {"job": "judge", "language": "python"}


@pytest.mark.parametrize(
    ("code", "fields", "expected"),
    [
        ("exit 3", {}, ("Finished", 3)),
        ("exit 137", {}, ("Finished", 137)),
        ("no-such-program", {}, ("Finished", 127)),
        ("kill -SEGV $$", {}, ("Finished", -11)),
        ("kill -9 -1; kill -9 1; exit 1", {}, ("Finished", 1)),
        ("exec tail /dev/zero", {"memory_limit_MB": 32}, ("Finished", -9)),
        ("sleep 100", {"run_timeout": 0.1}, ("TimeLimitExceeded", None)),
    ],
)
def test_the_codes_own_failure_is_a_result(url, code, fields, expected):
    answer = run_code(url, code, "bash", **fields)
    assert (answer["status"], ending(answer["run_result"])) == ("Failed", expected)
    assert answer["run_result"]["stdout"] == ""


def test_the_stack_may_grow_to_the_memory_limit(url):
    answer = run_code(url, "ulimit -s", "bash", memory_limit_MB=32)
    assert answer["run_result"]["stdout"] == f"{32 * 1024}\n"


def test_compiling_and_running_have_their_own_results_and_timeouts(url):
    def outcome(code, **fields):
        answer = run_code(url, code, "cpp", **fields)
        return answer["status"], ending(answer["compile_result"]), ending(answer["run_result"])

    done, late = ("Finished", 0), ("TimeLimitExceeded", None)
    source = "echo warning >&2; cat; echo '#!/bin/sh'; echo 'cat - data >out; cat out'"
    answer = run_code(
        url, source, "cpp", stdin="a", files={"data": encoded(b"b")}, fetch_files=["out"]
    )
    assert (answer["status"], answer["files"]) == ("Success", {"out": encoded(b"ab")})
    assert (answer["compile_result"]["stderr"], answer["run_result"]["stdout"]) == (
        "warning\n",
        "ab",
    )
    assert outcome("exit 1") == ("Failed", ("Finished", 1), None)
    assert outcome("sleep 100", compile_timeout=0.1, run_timeout=200) == ("Failed", late, None)
    sleeps = "echo '#!/bin/sh'; echo sleep 100"
    assert outcome(sleeps, compile_timeout=200, run_timeout=0.1) == ("Failed", done, late)


def test_what_cannot_run_is_a_sandbox_error_and_no_failure_of_the_code(url):
    answer = run_code(url, "fn main() {}", "rust")
    assert (answer["status"], answer["compile_result"]) == ("SandboxError", None)
    assert "has no `rustc`" in answer["message"]
    for path in ("/tmp", "/proc/a/b"):
        answer = run_code(url, "true", "bash", files={path: ""})
        assert (answer["status"], "cannot write" in answer["message"]) == ("SandboxError", True)


def test_a_bad_request_gets_sandbox_fusions_kind_of_error(url):
    status, answer = send(url, {"code": "", "language": "cuda"})
    assert (status, answer["detail"][0]["loc"]) == (422, ["body"])
    assert send(url, b"{")[0] == 422
    assert send(url, {"code": "", "language": "bash", "memory_limit_MB": 1 << 39})[0] == 422
    assert send(url, b"", {"Content-Length": str(api.MAX_BODY_BYTES + 1)})[0] == 413
    assert send(url)[0] == 405
    status, answer = send(url.replace("run_code", "run_jupyter"), {})
    assert (status, list(answer)) == (404, ["detail"])
    assert send(url.replace("run_code", "v1/ping")) == (200, "pong")


def test_it_listens_on_loopback_and_needs_its_token(url):
    assert urlsplit(url).hostname == "127.0.0.1"
    for wrong in ("", "/" + TOKEN[:-1], f"/{TOKEN}x", "/%C3%A9"):
        assert send(url.replace(f"/{TOKEN}", wrong), {"code": "", "language": "bash"})[0] == 403
    assert server.Token().text != server.Token().text
    with pytest.raises(dsec.InvalidRequest, match="16 to 256"):
        server.Token("short")


def test_a_sandbox_that_ends_under_a_run_gives_the_answer_that_verl_retries(url, project):
    def sleeper():
        return project.sql("select sandbox_id from commands where timeout = 123")

    with ThreadPoolExecutor() as threads:
        request = {"code": "sleep 100", "language": "bash", "run_timeout": 123}
        sent = threads.submit(send, url, request)
        project.get(until(sleeper)[0]["sandbox_id"]).stop()
        status, answer = sent.result()
    assert (status, answer["status"], answer["run_result"]) == (504, "SandboxError", None)


async def test_a_queued_request_hears_from_the_gateway_until_it_runs(client, monkeypatch):
    monkeypatch.setattr(api, "CLIENT_GRACE_SECONDS", -9.9)
    monkeypatch.setattr(api, "MAX_INTERIM_RESPONSES", 1000)
    body = b'{"code": "", "language": "bash", "compile_timeout": 0}'
    head = f"POST /{TOKEN}/run_code HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    interim = b"HTTP/1.1 100 Continue\r\n\r\n"

    async def post(origin):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(origin).port)
        writer.write(head.encode() + body)
        try:
            while (answer := await reader.readuntil(b"\r\n\r\n")) == interim:
                waited.set()
            return int(answer.split()[1])
        finally:
            writer.close()

    async def queued(origin):
        waited.clear()
        task = asyncio.create_task(post(origin))
        await waited.wait()
        return task

    def serving():
        return server.serving(api.application(runner, token), server.listen("127.0.0.1", 0))

    waited, name = asyncio.Event(), f"gateway-{new_id()}"
    async with dsec.AsyncClient(client.create_project(name, sandboxes=1)) as own:
        holder = await own.create("busybox")
        runner, token = Runner(own, {"bash": "python"}, 64), server.Token(TOKEN)
        async with serving() as origin:
            interrupted = await queued(origin)
        assert await interrupted == 504

        async with serving() as origin:
            monkeypatch.setattr(api, "MAX_HELD_BYTES", len(body))
            first = await queued(origin)
            assert await post(origin) == 504
            await holder.stop()
            assert (await first, await post(origin)) == (200, 200)
    client.remove_project(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "cause"), [("absent", "absent"), ("cobol=python", "no language `cobol`")]
)
def test_a_wrong_image_or_language_fails_at_the_start(cluster, flag, cause):
    done = cluster.dsec("gateway", "--code-image", "python", "--code-image", flag, check=False)
    assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "yes",
        "yes >/tmp/a; exit 1",
        "f() { f | f & }; f; sleep 100",
        "rm -rf /tmp /usr/bin; exit 1",
        "for n in $(seq 50); do tail /dev/zero & done; wait; exit 1",
    ],
)
def test_code_that_exhausts_its_sandbox_is_not_retried(url, code):
    answer = run_code(url, code, "bash", run_timeout=1, memory_limit_MB=64, fetch_files=["a"])
    assert answer["status"] == "Failed"
