"""Diffs, forks, rewinds and grades from savepoints, as a user makes them."""

import pytest

import dsec
from dsec_replay import replay

MAPPER = """
import mmap, os, sys
file = open("/m", "r+b")
mapped = mmap.mmap(file.fileno(), 0)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


def changed(box, step=None):
    return {change.path: change.kind for change in box.diff(step)}


@pytest.fixture
def box(client):
    with client.create("busybox", savepoints=True, job="saving", labels={"task": "7"}) as made:
        yield made


def test_a_diff_has_paths_kinds_and_text_also_after_the_end(cluster, client, box):
    box.write("/w/text", "one\ntwo\n")
    box.run(r"printf 'one\n2' >/w/text; printf '\0' >/w/binary; rm /etc/passwd")
    box.run("ls /; touch /w/text /tmp/passing; rm /tmp/passing")
    for _ in "running", "ended":
        assert changed(box, 1) == {"/w/text": "added"}
        assert changed(box, 3) == {}
        assert changed(box) == {"/etc/passwd": "deleted", "/w/binary": "added", "/w/text": "added"}
        passwd, binary, text = box.diff(2)
        assert passwd.diff.startswith("--- a/etc/passwd\n+++ /dev/null\n")
        assert (binary.size, binary.diff) == (1, None)
        assert text.diff == (
            "--- a/w/text\n+++ b/w/text\n@@ -1,2 +1,2 @@\n"
            " one\n-two\n+2\n\\ No newline at end of file\n"
        )
        with pytest.raises(dsec.NotFound, match="no savepoint of step 4"):
            box.diff(4)
        box.stop()
    query = "select step, path, kind, size from file_changes where sandbox_id = ? order by all"
    assert [tuple(row.values()) for row in client.sql(query, [box.id])] == [
        (1, "/w/text", "added", 8),
        (2, "/etc/passwd", "deleted", 0),
        (2, "/w/binary", "added", 1),
        (2, "/w/text", "modified", 5),
    ]
    assert cluster.dsec("diff", box.id, "--step", 1).stdout == (
        "added /w/text\n--- /dev/null\n+++ b/w/text\n@@ -0,0 +1,2 @@\n+one\n+two\n"
    )


def test_what_cannot_have_savepoints_says_why(client):
    with pytest.raises(dsec.InvalidRequest, match="function backend has no `savepoints`"):
        client.create("busybox", backend="function", savepoints=True)
    with pytest.raises(dsec.InvalidRequest, match="volume at /data"):
        client.create("busybox", volumes={"/data": "any"}, savepoints=True)
    with client.create("busybox") as plain:
        for call in plain.diff, lambda: plain.fork(1, at=0), lambda: plain.rewind(0):
            with pytest.raises(dsec.InvalidRequest, match="savepoints=True"):
                call()
    with pytest.raises(dsec.InvalidRequest, match="savepoints=True"):
        plain.diff()


def test_a_fork_of_an_ended_sandbox_keeps_its_job_labels_and_lineage(cluster, client, box):
    for word in "first", "second":
        box.write("/file", word)
    box.stop()
    with client.get(cluster.dsec("fork", box.id, "--at", 1).stdout.strip()) as fork:
        assert fork.read("/file") == b"first"
        assert (fork.info().job, fork.info().labels["task"]) == ("saving", "7")
        query = "select forked_from, forked_at_step from sandboxes where id = ?"
        assert client.sql(query, [fork.id]) == [{"forked_from": box.id, "forked_at_step": 1}]
        fork.run("echo more >>/file")
        assert changed(fork) == {"/file": "modified"}
    with box.fork(1, at=0)[0] as fork:
        assert fork.run("test -e /file").exit_code == 1


@pytest.mark.parametrize("image", ["busybox", "python"])
def test_persistent_shells_get_their_state_back(client, image):
    define = "greet() { echo \"hi $1\"; }; alias l='echo aliased'; a=(1 '2 3')" * (
        image == "python"
    )
    show = 'pwd; echo "$PLAIN|$GIVEN|${GONE-unset}"; umask; sh -c \'echo "$SENT"\''
    with client.create(image, savepoints=True, env={"GIVEN": "a", "GONE": "b"}) as box:
        setup = "mkdir '/a b'; cd '/a b'; PLAIN=\"it's\nhere\"; export SENT='$x\"'; umask 027"
        step = box.shell().run(f"{setup}; unset GONE; {define}").step
        box.shell().run("cd /; PLAIN=other; unset SENT")
        with box.fork(1, at=step, env={"GIVEN": "new"})[0] as fork:
            box.rewind(step)
            for each, given in (fork, "new"), (box, "a"):
                assert (
                    each.shell().run(show).text == f"/a b\nit's\nhere|{given}|unset\n0027\n$x\"\n"
                )
                if define:
                    assert each.shell().run('greet "${a[1]}"; l').text == "hi 2 3\naliased\n"
                each.shell().run("exit")
                assert each.shell().run("pwd").text == "/\n"


def test_a_shell_keeps_its_user_and_a_large_state_or_fails_its_next_command(client):
    with client.create("python", savepoints=True) as box:
        box.shell(user="1234").run("LONG=$(yes a line | head -c 300000)")
        kept = box.shell().run("cd /tmp").step
        too_large = box.shell().run("LONG=$LONG$LONG").step
        with box.fork(1, at=kept)[0] as fork:
            box.rewind(kept)
            for each in fork, box:
                assert each.shell().run("id -u; pwd; echo ${#LONG}").text == "1234\n/tmp\n300000\n"
        box.rewind(too_large)
        refused = box.shell().run("touch /ran")
        assert (refused.exit_code, changed(box)) == (1, {})
        assert "the state of this shell was not kept" in refused.text
        assert box.shell().run("id -u").text == "0\n"


def test_a_rewind_is_a_step_that_ends_processes_and_can_be_replayed(cluster, client, box):
    box.run("echo kept >/file")
    box.run(
        "rm /file /etc/passwd; mv /bin /moved; (while :; do echo >/busy; done) >/dev/null 2>&1 &"
    )
    cluster.dsec("rewind", box.id, 1)
    assert (
        box.run("cat /file; ls /busy /moved /etc/passwd 2>/dev/null").text == "kept\n/etc/passwd\n"
    )
    assert changed(box) == {"/file": "added"}
    box.stop()
    assert box.steps()[2].action == dsec.actions.Rewind(to=1)
    assert replay(client, box.id, ignore_patterns=["^/busy$"]).diverged_at is None


def test_a_rewind_puts_back_times_and_modes_of_what_it_writes_over(box):
    show = "stat -c '%n %a %y' /w/*/ /w/*/*; cat /w/*/*"
    box.run("mkdir /w; cd /w; mkdir a b c; echo 1 | tee a/grows a/sets_id b/file; echo 123 >a/less")
    box.run("cd /w; echo >c/stays; chmod 6755 a/sets_id; touch -d @1000 * */*")
    before = box.run(show)
    box.run("cd /w; echo 22 | tee a/*; chmod 6755 a/sets_id; chmod 600 a/grows; rm b/file")
    box.run("cd /w; touch c/new; touch -d @1000 b c")
    box.rewind(before.step)
    after = box.run(show)
    assert after.text == before.text
    with box.fork(1, at=after.step - 1)[0] as fork:
        assert fork.run(show).text == before.text


def test_a_rewinds_savepoint_has_what_the_main_process_wrote_as_it_started(client):
    edit = "[ -e /file ] && echo new >/file && touch -d @1000 /file"
    main = f"{edit}; echo $$ >/dev/shm/main; exec sleep 1000"
    is_up = {"test": "kill -0 $(cat /dev/shm/main)", "interval": 0.05}
    with client.create("busybox", command=main, healthcheck=is_up, savepoints=True) as box:
        first = box.run("echo old >/file; touch -d @1000 /file").step
        box.run("echo other >/file")
        box.rewind(first)
        assert [each.diff.splitlines()[-1] for each in box.diff()] == ["+new"]


def test_a_rewind_starts_the_main_process_again(client):
    main = "cat /config >/dev/shm/loaded; exec sleep 1000"
    with client.create("busybox", command=main, savepoints=True) as box:
        first = box.run("echo first >/config").step
        second = box.run("echo second >/config").step
        for step, loaded in (first, "first\n"), (second, "second\n"):
            box.rewind(step)
            assert box.run("cat /dev/shm/loaded; pidof sleep | wc -w").text == f"{loaded}1\n"
    assert replay(client, box.id).diverged_at is None


def test_a_background_process_is_saved_with_the_steps_that_follow_and_at_its_end(box):
    process = box.start("read _; echo >/early; echo; read _; echo >/late")
    process.write("\n")
    next(process.output())
    box.run("true")
    assert changed(box) == {"/early": "added"}
    process.write("\n")
    process.wait()
    assert changed(box) == {"/early": "added", "/late": "added"}
    box.run("rm /early /late")
    box.rewind(process.step)
    assert changed(box) == {"/early": "added", "/late": "added"}


def test_the_step_of_a_process_stands_for_its_end(box):
    job = box.start("echo begun >/file; read _; echo done >>/file")
    box.run("true")
    job.write("\n")
    steps = {job.wait().step: b"begun\ndone\n"}
    killed = box.start("read _; echo killed >/file; echo; sleep 1000")
    killed.write("\n")
    next(killed.output())
    killed.kill()
    steps[killed.wait().step] = b"killed\n"
    for _ in "running", "ended":
        for step, content in steps.items():
            with box.fork(1, at=step)[0] as fork:
                assert fork.read("/file") == content
        box.stop()


def test_the_step_of_a_server_stands_for_its_start(box):
    graceful = "trap exit TERM; echo; while :; do usleep 1000; done"
    servers = [box.start(each) for each in ("sleep 1000", "sleep 1000", graceful)]
    next(servers[2].output())
    box.run("echo >/later")
    servers[1].kill()
    servers[2].signal(15)
    assert servers[2].wait().outcome == "exited"
    for server in servers:  # the first one ends only in its rewind
        box.rewind(server.step)
        assert changed(box) == {}


def test_a_step_of_the_command_line_stands_for_its_end(cluster, box):
    cluster.dsec("exec", box.id, "--", "sh", "-c", "sleep 0.2; echo late >/one")
    with box.fork(1, at=1)[0] as fork:
        assert fork.read("/one") == b"late\n"
    box.run("rm /one")
    box.rewind(1)
    assert box.read("/one") == b"late\n"


def test_writes_through_a_mapping_that_stays_open_are_saved(client):
    with client.create("python", savepoints=True) as box:
        box.write("/m", "....")
        process = box.start(["python3", "-c", MAPPER])
        output = process.output()
        for line, path, content in [
            ("mapped[0] = 97", "/m", "a..."),
            ("mapped[1] = 98", "/m", "ab.."),
            ("os.link('/m', '/n'); os.unlink('/m')", "/n", "ab.."),
            ("mapped[2] = 99", "/n", "abc."),
            ("mapped[3] = 100; mapped.close()", "/n", "abcd"),
        ]:
            process.write(f"{line}\n")
            next(output)
            box.run("sleep 0.03")  # so that the file's ctime is no longer recent
            [change] = box.diff()
            assert (change.path, change.diff.split("\n")[3]) == (path, f"+{content}")


def test_more_changes_than_the_kernel_queues_are_all_saved(client, box):
    box.run("mkdir /w")
    box.run("cd /w; for i in $(seq 17000); do : >$i; done; echo last >/etc/passwd")
    box.stop()
    query = "select count(*) as paths from file_changes where sandbox_id = ? and step = 2"
    assert client.sql(query, [box.id]) == [{"paths": 17_001}]
    assert len(box.diff(2)) == 17_001


def test_a_pause_loses_nothing(box):
    box.shell().run("cd /tmp; echo one >file")
    box.pause()
    assert changed(box) == {"/tmp/file": "added"}
    with box.fork(1, at=1)[0] as fork:
        assert fork.shell().run("cat file").text == "one\n"
    assert box.info().state == "paused"
    box.run("rm /tmp/file")
    assert changed(box, 2) == {"/tmp/file": "deleted"}


def test_a_grade_at_a_step_takes_the_changes_for_the_agents(client):
    with client.create("busybox", savepoints=True, workdir="/w") as box:
        box.run("echo wrong >answer; echo >/etc/planted")
        box.run("echo right >answer")
        command = "grep right answer && ! test -e /etc/planted"
        assert box.grade(command, at=1, report=False).reward == 0
    grade = box.grade(command, at=2, report=False)
    assert (grade.reward, [*grade.dropped]) == (1, ["/etc/planted"])
    assert box.grade("! test -e answer", at=0, report=False).reward == 1
    query = "select call_step, reward from rewards where sandbox_id = ? order by call_step"
    assert [[*row.values()] for row in client.sql(query, [box.id])] == [[0, 1], [1, 0], [2, 1]]
    assert client.sql("select reward from sandboxes where id = ?", [box.id]) == [{"reward": None}]


def test_a_step_past_the_limit_is_not_kept_and_can_be_undone(client, box):
    box.write("/small", "before")
    assert box.run("fallocate -l 600M /huge; cat /huge >/dev/null; echo >/other").exit_code == 0
    for call in lambda: box.diff(2), lambda: box.fork(1, at=2), lambda: box.rewind(2):
        with pytest.raises(dsec.NotFound, match=r"were not kept.*at most 512 MiB.*/huge") as error:
            call()
        assert error.value.reason == "not_kept"
    assert box.grade("true", at=2).outcome == "files_refused"
    box.run("rm /huge")
    assert changed(box, 3) == {"/other": "added"}
    query = "select step from savepoints where sandbox_id = ? and not_kept is not null"
    assert client.sql(query, [box.id]) == [{"step": 2}]
    box.run("fallocate -l 600M /huge; cat /huge >/dev/null")
    box.rewind(1)
    assert changed(box) == {"/small": "added"}


def test_a_grade_at_a_step_has_the_working_tree_of_a_grade_at_that_time(client, tmp_path):
    (tmp_path / "source").write_text("old")
    client.import_image(tmp_path, "saved-workspace", at="/work")
    with client.create("busybox", layers=["saved-workspace"], savepoints=True) as box:
        box.run("echo new >/work/source; mkdir /outside; echo >/outside/file")
        live, past = (box.grade("grep new /work/source", at=at) for at in (None, 1))
    assert (past.reward, past.arrived, past.dropped) == (1, live.arrived, live.dropped)
    assert live.dropped


def test_a_rewind_follows_no_link_that_took_a_folders_place(box):
    box.run("mkdir /w; echo kept >/w/file; echo kept >/tmp/file")
    box.run("rm -r /w /tmp; mkdir /elsewhere; ln -s elsewhere /w; ln -s elsewhere /tmp")
    box.rewind(1)
    assert box.run("cat /w/file /tmp/file; stat -c %a /tmp").text == "kept\nkept\n1777\n"
    box.run("rm -r /tmp")
    box.rewind(0)
    assert (changed(box), box.stat("/tmp").mode) == ({}, 0o1777)
