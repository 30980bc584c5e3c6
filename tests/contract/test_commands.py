import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests.cluster import until
from tests.contract.probes import await_file, peak_mb, sleepers, when

MIB = 1 << 20


def test_a_result_has_both_streams_and_the_exit_code(box):
    result = box.run("echo out; echo err >&2; exit 3")
    assert (result.outcome, result.exit_code, result.step) == ("exited", 3, 1)
    assert (result.stdout, result.stderr, result.text) == (b"out\n", b"err\n", "out\nerr\n")
    assert not result.truncated


def test_without_stdin_a_reader_meets_the_end_at_once(box):
    assert box.run("cat; read v; echo rc=$?").text == "rc=1\n"


def test_only_the_shell_parses_shell_text(debian):
    assert debian.run("echo $((6*7)) $(case k in k) echo ok;; esac)").text == "42 ok\n"
    assert debian.run("cat <<'END'\n$x 'a' \"b\" \\\nEND").text == "$x 'a' \"b\" \\\n"
    assert debian.run("[[ -n $BASH_VERSION ]]").exit_code == 0
    broken = debian.run("if then (")
    assert (broken.outcome, broken.exit_code) == ("exited", 2)
    assert b"syntax error" in broken.stderr


def test_an_argv_is_not_parsed(box):
    words = ["$HOME", "a b", "", "*", "\udcff\n"]
    assert box.run(["printf", "[%s]", *words]).stdout == b"[$HOME][a b][][*][\xff\n]"


def test_bytes_are_the_same_in_the_result_the_stream_and_the_log(client, box):
    result = box.run(r"printf 'x\377\000y'")
    assert result.stdout == b"x\xff\0y"
    assert b"".join(box.process(result.id).stream()) == b"x\xff\0y"
    assert client.history(box.id).steps[0].result.stdout.data == b"x\xff\0y"


def test_a_flood_keeps_its_head_and_tail_in_bounded_memory(cluster, create, backend):
    flood_mb = 2048 if backend == "container" else 256  # which is more than the guest's memory too
    box = create("python", memory_mb=32)
    before = peak_mb(cluster.pid("node"))
    result = box.run(f"echo START; head -c {flood_mb}M /dev/zero; echo END")
    assert (result.exit_code, result.truncated) == (0, True)
    assert result.stdout_size == flood_mb * MIB + 10
    assert result.stdout == b"START\n" + bytes(MIB - 10) + b"END\n"
    assert peak_mb(cluster.pid("node")) - before < 64


@pytest.mark.parametrize("cap", [0, 1, 9, 10, 11])
def test_the_cap_just_under_and_just_over(box, cap):
    result = box.run("printf 0123456789; printf 0123456789 >&2", max_output=cap)
    assert len(result.stdout) == len(result.stderr) == min(cap, 10)
    assert (result.truncated, result.stdout_size) == (cap < 10, 10)


def test_output_larger_than_a_message(box):
    expected = "".join(f"{n}\n" for n in range(1, 1_500_001)).encode()
    result = box.run("seq 1500000; seq 3 >&2", max_output=16 * MIB)
    assert (result.stdout == expected, result.stderr) == (True, b"1\n2\n3\n")


def test_a_timeout_ends_a_command_that_ignores_signals(box):
    script = "echo go; trap '' TERM; while :; do date >>/tmp/t; sleep .1; done"
    result = box.run(script, timeout=1)
    assert (result.outcome, result.stdout, result.exit_code) == ("timed_out", b"go\n", 137)
    size = box.stat("/tmp/t").size
    assert box.run("sleep .3; wc -c </tmp/t").text.strip() == str(size)


def test_a_kill_ends_the_whole_tree_and_nothing_else(box):
    box.run("sleep 900 &")
    process = box.start("setsid sleep 901 & (sleep 902 &); sleep 903")
    until(lambda: sleepers(box) == {"900", "901", "902", "903"})
    process.kill()
    assert sleepers(box) == {"900"}
    assert (process.wait().outcome, process.wait().exit_code) == ("signalled", 137)


def test_a_child_outlives_its_command_and_its_output_goes_nowhere(box):
    script = f"({when('/tmp/go')}; seq 100000; echo late >&2; touch /tmp/lived) & echo up"
    assert box.run(script).text == "up\n"
    assert box.run(f"touch /tmp/go; {when('/tmp/lived')}; echo mine", timeout=20).text == "mine\n"


def test_a_signal_gives_its_number(box):
    result = box.run("kill -TERM $$")
    assert (result.outcome, result.exit_code) == ("signalled", 143)


def test_50_mib_of_stdin(box):
    data = random.Random(1).randbytes(50 * MIB)
    assert box.run(["md5sum"], stdin=data).text[:32] == hashlib.md5(data).hexdigest()


@pytest.mark.parametrize("size", [0, 1, 65_536, 65_537, MIB, MIB + 1])
def test_stdin_around_the_sizes_at_which_it_travels_differently(box, size):
    data = random.Random(size).randbytes(size)
    assert box.run(["cat"], stdin=data, max_output=2 * MIB).stdout == data


def test_stdin_that_is_never_read_does_no_harm(box):
    assert box.run("echo done", stdin=bytes(5 * MIB)).text == "done\n"
    assert box.run("sleep 60", stdin=bytes(5 * MIB), timeout=0.3).outcome == "timed_out"


def test_1_mib_of_argv_or_of_script(debian):
    words = ["x" * 1023] * 1024
    assert debian.run(["echo", *words], max_output=2 * MIB).stdout_size == MIB
    assert debian.run(f"v={'x' * MIB}; echo ${{#v}}").text == f"{MIB}\n"


@pytest.mark.parametrize(
    ("command", "options", "exit_code", "named"),
    [
        (["no-such-program"], {}, 127, "no-such-program"),
        (["/etc"], {}, 126, "/etc"),
        ("true", {"cwd": "/no/such"}, 126, "/no/such"),
        ("true", {"user": "nobody-here"}, 126, "nobody-here"),
    ],
)
def test_what_the_workload_could_have_removed_is_a_result(box, command, options, exit_code, named):
    result = box.run(command, **options)
    assert (result.outcome, result.exit_code) == ("exited", exit_code)
    assert named in result.stderr.decode()


@pytest.mark.parametrize(
    ("command", "options", "named"),
    [
        ([], {}, "command"),
        ("echo \0", {}, "NUL"),
        ("true", {"timeout": -1}, "timeout"),
        ("true", {"max_output": 1 << 40}, "max_output"),
        ("true", {"env": {"A=B": "c"}}, "variable"),
        ("true", {"id": "two\nlines"}, "id"),
        ("x" * 5 * MIB, {}, "limit"),
    ],
    ids=range(7),
)
def test_a_bad_request_names_its_fault_and_is_no_step(box, command, options, named):
    with pytest.raises(dsec.InvalidRequest, match=named):
        box.run(command, **options)
    assert box.run("true").step == 1


def test_a_command_overrides_create(create):
    box = create(env={"A": "create", "B": "create"}, workdir="/new/work", user="1234:99")
    probe = "echo $A $B $PWD $(id -u):$(id -g) $HOME"
    assert box.run(probe).text == "create create /new/work 1234:99 /\n"
    assert box.shell().run(probe).text == "create create /new/work 1234:99 /\n"
    result = box.run(probe, env={"B": "run"}, cwd="/tmp", user="root")
    assert result.text == "create run /tmp 0:0 /root\n"
    assert box.run(["pwd"], cwd="..").text == "/new\n"


def test_an_id_runs_once_for_any_client(cluster, box):
    script = f"touch /began; {when('/go')}; echo x >>/c; cat /proc/sys/kernel/random/uuid"
    with ThreadPoolExecutor() as threads:
        with dsec.Client(cluster.url) as doomed:
            dropped = threads.submit(doomed.get(box.id).run, script, id="once")
            await_file(box, "/began")
        assert isinstance(dropped.exception(), dsec.Unavailable)
        repeats = [threads.submit(box.run, script, id="once") for _ in range(3)]
        box.write("/go", "")
        results = {repeat.result() for repeat in repeats}
    assert results == {box.run(script, id="once")}
    assert box.read("/c") == b"x\n"


@pytest.mark.parametrize("other", [{"stdin": b"b"}, {"stdin": b"a", "env": {"A": "1"}}, {}])
def test_an_id_with_other_arguments_is_a_conflict(box, other):
    box.run("cat", stdin=b"a", id="taken")
    with pytest.raises(dsec.Conflict, match="taken"):
        box.run("cat", id="taken", **other)


def test_steps_count_without_gaps_under_concurrency(client, box):
    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(lambda n: box.run(["echo", str(n)]), range(100)))
    assert [result.text for result in results] == [f"{n}\n" for n in range(100)]
    rows = client.sql("select step, id from commands where sandbox_id = ?", [box.id])
    assert {(row["step"], row["id"]) for row in rows} == {(r.step, r.id) for r in results}
    assert sorted(result.step for result in results) == list(range(1, 101))


def test_the_log_has_what_is_needed_to_do_each_step_again(client, box):
    large = random.Random(2).randbytes(2 * MIB)
    box.run(["cat"], stdin="in", env={"A": "1"}, cwd="/tmp", timeout=9)
    box.write("/f", large, mode=0o600)
    box.shell("s").run("cd /")
    cat = box.start(["cat"])
    cat.write("typed", close=True)
    cat.wait()
    box.remove("/f")
    run, write, shell, start, feed, remove = (s.action for s in client.history(box.id).steps)
    assert (run.command, run.stdin.data, run.env) == (("cat",), b"in", {"A": "1"})
    assert (run.cwd, run.timeout) == ("/tmp", 9)
    assert (write.path, write.mode) == ("/f", 0o600)
    assert write.content.blob == f"sha256:{hashlib.sha256(large).hexdigest()}"
    assert (shell.shell, start.background, remove.path) == ("s", True, "/f")
    assert (feed.process, feed.content.data, feed.close) == (cat.id, b"typed", True)


def test_a_command_begins_as_under_docker_exec(box):
    variables = dict(line.split("=", 1) for line in box.run(["env"]).text.splitlines())
    assert variables.keys() == {"PATH", "HOME", "HOSTNAME"}
    assert variables["HOSTNAME"] == box.run(["hostname"]).text.strip()
    assert "HOSTNAME=mine\n" in box.run(["env"], env={"HOSTNAME": "mine"}).text
    status = box.run(["grep", "-E", "^(Umask|SigBlk|SigIgn)", "/proc/self/status"]).text
    assert status.split()[1::2] == ["0022", "0" * 16, "0" * 16]


def test_merged_output_is_in_the_order_written(box):
    script = "for i in $(seq 300); do echo o$i; echo e$i >&2; done; echo end >/dev/stderr"
    expected = "".join(f"o{i}\ne{i}\n" for i in range(1, 301)).encode() + b"end\n"
    for command in (script, ["sh", "-c", script]):
        result = box.run(command, merge_output=True)
        assert (result.stdout, result.stderr, result.exit_code) == (expected, b"", 0)
    missing = box.run(["nope"], merge_output=True, timeout=60)
    assert (missing.stdout, missing.stderr) == (b"dsec: nope: command not found\n", b"")


@pytest.mark.parametrize("lossless", [False, True])
def test_a_background_process_merges_its_output(box, lossless):
    process = box.start("echo a >&2; cat; echo c >&2", merge_output=True, lossless=lossless)
    process.write("b\n", close=True)
    assert b"".join(process.stream()) == process.wait().stdout == b"a\nb\nc\n"
