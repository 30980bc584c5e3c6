"""A snapshot or a fork has the files that its sandbox had, whatever was done to them."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import dsec
from dsec_events.api.wire import new_id
from tests.contract.probes import await_file, sleepers

DUMP = """
import hashlib, json, os, stat, sys
found, links = {}, {}
for folder, folders, files in os.walk(sys.argv[1]):
    folders.sort()
    for path in (os.path.join(folder, name) for name in sorted(folders + files)):
        s = os.lstat(path)
        facts = found[path] = [s.st_mode, s.st_uid, s.st_gid]
        if stat.S_ISLNK(s.st_mode):
            facts.append(os.readlink(path))
            continue
        facts.append({name: os.getxattr(path, name).hex() for name in os.listxattr(path)})
        if stat.S_ISREG(s.st_mode):
            facts += [s.st_mtime_ns, hashlib.sha256(open(path, "rb").read()).hexdigest()]
            facts.append(links.setdefault((s.st_dev, s.st_ino), path))
print(json.dumps(found))
"""
TREE = "mkdir -p /w/a/sub/deep /w/b /w/c; cd /w; for f in a/1 a/2 a/sub/3 a/sub/deep/4 b/5 c/6 f; "
TREE += "do echo $f >$f; done"


def sh(box, script, **options):
    result = box.run(f"set -e; {script}", **options)
    assert result.exit_code == 0, result.text
    return result.text.strip()


def dump(box, path="/w"):
    result = box.run(["python3", "-c", DUMP, path])
    assert result.exit_code == 0, result.text
    return json.loads(result.stdout)


def files(box, path="/w"):
    return sh(box, f"cd {path}; find . ! -type d | cut -c3- | sort").split()


def digests(client, box):
    return client.sql("select digests from sandboxes where id = ?", [box.id])[0]["digests"]


@pytest.fixture
def fork():
    """Of files alone, which is all that a container has. `test_forks` has those with memory."""
    with ExitStack() as stack:

        def make(parent, count=None, **options):
            forks = parent.fork(count or 1, memory=False, **options)
            forks = [stack.enter_context(each) for each in forks]
            return forks if count else forks[0]

        yield make


@pytest.fixture
def layered(box, fork):
    """A sandbox whose image has TREE."""
    sh(box, TREE)
    return fork(box)


def test_every_kind_of_file_keeps_its_attributes(debian, fork, backend):
    sh(debian, "mkdir -p /w/shared /w/empty; cd /w; echo x >plain; ln plain shared/hard")
    sh(debian, "cd /w; echo y >own; chown 1000:65535 own; chmod 6750 own; chmod 1777 shared")
    sh(debian, "cd /w; ln -s /etc/shadow out; ln -s ../../.. up; chown -h 7:8 out; mkfifo pipe")
    sh(debian, r"cd /w; touch $'caf\xe9 \n' .wh.plain '!'; touch -d @1234567890.123456789 plain")
    sh(debian, "cd /w; echo head >sparse; truncate -s 9M sparse; echo mid >>sparse")
    sh(debian, "cd /w; truncate -s 12M sparse; cp /usr/bin/chown capable; chmod 600 plain")
    script = """if True:
        import os, socket, struct
        os.setxattr("plain", "user.note", b"\\0\\xff")
        os.setxattr("capable", "security.capability", struct.pack("<5I", 0x2000001, 1, 0, 0, 0))
        entries = [(1, 7, -1), (2, 4, 1000), (4, 0, -1), (8, 5, 42), (16, 5, -1), (32, 0, -1)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
        os.setxattr("plain", "system.posix_acl_access", acl)
        os.setxattr("shared", "system.posix_acl_default", acl)
        os.setxattr("own", "user.empty", b"")
        os.setxattr("own", "user." + "n" * 250, b"v" * 3000)
        os.symlink("t" * 4095, "far")
        os.utime("sparse", (0, 0))
        socket.socket(socket.AF_UNIX).bind("socket")
    """
    assert debian.run(["python3", "-c", script], cwd="/w").exit_code == 0
    before = dump(debian)
    del before["/w/socket"]
    child = fork(debian)
    # Linux 6.1, which guests may run, enforces a layer's ACLs but cannot show the ids in them.
    assert dump(child if backend == "container" else fork(debian, backend="container")) == before
    assert sh(child, "cat /w/plain", user="1000") == "x"
    sh(child, "touch /tmp/t; /w/capable 5 /tmp/t; ! chown 6 /tmp/t", user="1000")


def test_deletions_and_renames_hold_through_generations(debian, fork):
    box = debian
    for script in (
        TREE,
        "cd /w; mv a z; rm z/1 f; echo new >z/sub/n; rm -r b; mkdir b; touch b/7",
        "cd /w; mv z/sub c/moved; mv c/moved/deep c/moved/deeper; mkdir f; mv z f/y",
        "cd /w; mv b t; mv c b; mv t c; rm -r f; echo file >f; chmod 700 b/moved",
        "cd /w; mv b t; mv t b; rm -r c; ln -s b c; rm f; mkdir f; mv /usr/share/doc/git f",
    ):
        sh(box, script)
        before = dump(box)
        box = fork(box)
        assert dump(box) == before, script
    assert box.run("test -e /usr/share/doc/git").exit_code == 1
    assert box.read("/w/b/moved/deeper/4") == b"a/sub/deep/4\n"


def test_what_is_excluded_is_as_in_the_image(layered, fork):
    sh(layered, "cd /w; echo edited >f; rm b/5; touch 'x[1]' a/n.pyc a/sub/m.pyc a/kept c/7")
    sh(layered, "cd /w; rm -r a/sub; mkdir a/sub; echo forged >a/sub/3; touch a/sub/8")
    child = fork(layered, exclude=["/w/f", "/w/b/", "/**/*.pyc", "/w/x[1]", "/w/a/sub/3", "/w/c/*"])
    assert files(child) == ["a/1", "a/2", "a/kept", "a/sub/3", "a/sub/8", "b/5", "c/6", "f"]
    assert sh(child, "cat /w/f /w/a/sub/3") == "f\na/sub/3"


def test_a_renamed_folder_and_its_excluded_origin_are_apart(layered, fork):
    sh(layered, "mv /w/a /w/z")
    child = fork(layered, exclude=["/w/a", "/w/z/2"])
    sh(child, "rm /w/z/sub/3; touch /w/a/sub/new")
    assert files(child, "/w/z") == ["1", "sub/deep/4"]
    assert files(child, "/w/a") == ["1", "2", "sub/3", "sub/deep/4", "sub/new"]


def test_its_layer_can_lie_on_another_image(layered, create):
    sh(layered, "cd /w; mv a/sub z; rm b/5; touch b/7")
    other = create(layers=[layered.pack_changes().layer.digest])
    assert files(other) == ["b/7", "z/3", "z/deep/4"]
    assert sh(other, "ls /w/b") == "7"


def test_a_snapshot_is_an_image_with_its_sandboxs_settings(client, create):
    box = create(env={"A": "1"}, user="1000", workdir="/tmp")
    sh(box, "echo x >made")
    image = box.snapshot(name := f"snap:{new_id()}")
    assert image == client.inspect_image(name)
    sh(box, "echo later >made")
    box.stop()
    assert sh(create(name), "echo $A $(id -u) $PWD $(cat made)") == "1 1000 /tmp x"
    client.remove_image(name)


def test_forks_have_the_parents_settings_and_go_their_own_ways(client, create, fork):
    options = {"memory_mb": 99, "pids": 77, "job": new_id(), "idle_timeout": 1234}
    parent = create(env={"A": "1", "B": "1"}, labels={"k": "v"}, **options)
    sh(parent, "echo 0 >/n; sleep 900 &")
    names = client.list_images()
    one, two = fork(parent, 2, env={"B": "2"}, cpus=0.5)
    assert client.list_images() == names
    sh(one, "echo 1 >>/n")
    assert [each.read("/n") for each in (parent, one, two)] == [b"0\n", b"0\n1\n", b"0\n"]
    assert (sleepers(parent), sleepers(one)) == ({"900"}, set())
    assert sh(two, "echo $A $B") == "1 2"
    query = f"select {', '.join(options)}, cpus, labels['k'] as k from sandboxes where id = ?"
    assert client.sql(query, [two.id]) == [{**options, "cpus": 0.5, "k": "v"}]
    origin = """
        select forked_from, step, layer = digests[-1] as on_top from sandboxes
        join steps on sandbox_id = forked_from and step = forked_at_step where sandboxes.id = ?
    """
    assert client.sql(origin, [two.id]) == [{"forked_from": parent.id, "step": 2, "on_top": True}]


def test_forking_again_with_an_id_gives_the_same_forks(box, fork):
    first = fork(box, 2, id=(id := new_id()))
    sh(box, "touch /later")
    assert [each.id for each in box.fork(2, id=id, memory=False)] == [each.id for each in first]


def test_an_unchanged_sandbox_adds_no_layer(client, box, fork):
    sh(box, "touch /tmp/t /bin/t; rm /tmp/t /bin/t; echo 127.0.0.1 db >>/etc/hosts")
    sh(box, "echo other >/etc/hostname; touch /dev/shm/t /bin/excluded")
    child = fork(box, exclude="/bin/excluded")
    assert digests(client, child) == digests(client, box)
    assert sh(child, "cat /etc/hostname; stat -c %a /tmp") == f"{child.id}\n1777"


def test_the_copy_is_of_one_moment(box, fork):
    sh(box, "mkdir /w; head -c 20000000 /dev/urandom >/w/m")
    box.start("i=0; while :; do i=$((i+1)); echo >>/w/a; echo >>/w/z; done")
    await_file(box, "/w/z")
    first, last = map(int, sh(fork(box), "stat -c %s /w/a /w/z").split())
    assert first - last in (0, 1)
    size = box.stat("/w/z").size
    sh(box, f"until [ $(stat -c %s /w/z) -gt {size} ]; do :; done", timeout=20)


def test_snapshots_and_commands_may_overlap(box):
    sh(box, "head -c 5000000 /dev/urandom >/data")
    with ThreadPoolExecutor() as threads:
        packs = [threads.submit(box.pack_changes) for _ in range(4)]
        while not all(each.done() for each in packs):
            assert box.run("sleep 9", timeout=0.01).outcome == "timed_out"
    assert len({each.result().layer for each in packs}) == 1


MESS = """
import contextlib, fcntl, os
os.makedirs("/w/lost+found/lost+found.d")
os.chdir("/w")
for name in ("n" * 255, "lost+found/f", "capable", "noted", "leased"):
    open(name, "w").write("x")
with contextlib.suppress(OSError):  # some kernels store this, and then refuse to read it
    os.setxattr("capable", "security.capability", b"")
os.setxattr("noted", "user.large", b"v" * 4000)
for name, size in (("scratch", 2 << 30), ("huge", 1 << 40)):
    with open(name, "wb") as file:
        file.truncate(size)
with open("huge", "r+b") as file:
    file.seek(1 << 39)
    file.write(b"middle")
for name, levels in (("d", 3000), ("l" * 255, 40)):
    os.chdir("/w")
    for level in range(levels):
        os.mkdir(name)
        open(f"after-{level % 2}", "w").write(str(level))
        os.chdir(name)
os.set_inheritable(leased := os.open("/w/leased", os.O_RDWR), True)
fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
if os.fork() == 0:
    os.closerange(0, 3)
    os.execvp("sleep", ["sleep", "900"])
"""
CHECK_MESS = """
import os, sys
os.chdir(sys.argv[1])
assert [open(name).read() for name in ("n" * 255, "lost+found/f", "capable", "leased")] == [*"xxxx"]
assert os.path.isdir("lost+found/lost+found.d")
assert os.getxattr("noted", "user.large") == b"v" * 4000
assert [os.path.getsize(name) for name in ("scratch", "huge")] == [2 << 30, 1 << 40]
assert os.pread(os.open("scratch", os.O_RDONLY), 9, 1 << 30) == bytes(9)
assert os.pread(os.open("huge", os.O_RDONLY), 8, (1 << 39) - 1) == b"\\0middle\\0"
for name, levels in (("d", 3000), ("l" * 255, 40)):
    os.chdir(sys.argv[1])
    for level in range(levels):
        assert open(f"after-{level % 2}").read() == str(level)
        os.chdir(name)
"""


@pytest.mark.slow
def test_any_tree_can_be_forked_and_graded(debian, fork, slowness):
    def check(box, place):
        result = box.run(["python3", "-c", CHECK_MESS, place], timeout=100 * slowness)
        assert result.exit_code == 0, result.text

    made = debian.run(["python3", "-c", MESS], timeout=100 * slowness)
    assert made.exit_code == 0, made.text
    changes = debian.pack_changes()
    assert changes.layer.size < 32 << 20
    check(child := fork(debian), "/w")
    sh(child, "mv /w /moved")  # so that all of it is copied again, out of a layer
    check(fork(child), "/moved")
    assert child.grade(["python3", "-c", CHECK_MESS, "/moved"], paths="/moved").reward == 1


def test_more_data_than_a_node_keeps_in_memory(box, fork):
    sh(box, "mkdir /w; cd /w; head -c 1000000 /dev/urandom >small; ln small again")
    sh(box, "cd /w; for i in $(seq 35); do cat small; done >large; ln large same")
    assert sh(fork(box), "md5sum /w/*") == sh(box, "md5sum /w/*")


@pytest.mark.slow
def test_the_layers_have_a_limit(client, create, fork, tmp_path):
    def pack(number):
        (folder := tmp_path / str(number)).mkdir()
        (folder / str(number)).touch()
        layer = client.import_image(folder, name := f"one-of-many:{number}").layers[0]
        client.remove_image(name)
        return layer

    room = 200 - len(digests(client, create()))
    with ThreadPoolExecutor(4) as threads:
        box = create(layers=[*threads.map(pack, range(room - 1))])
    sh(box, "rm /0")
    full = fork(fork(box))
    sh(full, "test ! -e /0; rm /1")
    with pytest.raises(dsec.InvalidRequest, match="200 layers"):
        full.fork(1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda box: box.snapshot("no good"), "name"),
        (lambda box: box.snapshot("n", exclude=["*.pyc"]), "absolute"),
        (lambda box: box.snapshot("n", exclude=["/a/../b"]), r"\.\."),
        (lambda box: box.snapshot("n", exclude=["/a"] * 257), "exclude"),
        (lambda box: box.fork(0), "count"),
        (lambda box: box.fork(1, memory=5), "memory"),
        (lambda box: box.fork(1, image="python"), "parent"),
    ],
)
def test_bad_arguments_are_named(box, call, cause):
    with pytest.raises(dsec.InvalidRequest, match=cause):
        call(box)


def test_an_ended_sandbox_has_no_snapshot(box):
    box.stop()
    with pytest.raises(dsec.SandboxEnded):
        box.snapshot("n")


def test_a_secret_in_a_file_stops_a_snapshot_but_no_fork_and_no_grade(client, create, caplog):
    box = create(secrets={"KEY": "a-secret-value"}, workdir="/work")
    # The second straddles two reads, and the third is a key that came with a command.
    box.run("echo $KEY >plain; (head -c 1048570 /dev/urandom; echo $KEY) >large; touch $KEY clean")
    box.run("ln -s $HF_TOKEN link", env={"HF_TOKEN": "a-passed-key-1"})
    files = ["/work/[secret KEY]", "/work/large", "/work/link", "/work/plain"]
    with pytest.raises(dsec.InvalidRequest, match="would store a secret") as refusal:
        box.snapshot(f"refused-{box.id}")
    assert f"in {', '.join(files)}. " in str(refusal.value)
    assert client.history(box.id).steps[-1].result.layer is None

    with box.fork(1)[0] as fork:
        assert fork.run("cat plain").stdout == b"a-secret-value\n"
    grade = box.grade("cat plain; test -e clean")
    assert (grade.reward, grade.result.text) == (1, "a-secret-value\n")
    for id in (fork.id, grade.grader):
        printed = [step.result.stdout for step in client.history(id).steps]
        assert b"*" * 14 + b"\n" in [each.data for each in printed if each]
    assert box.grade("test -e absent").reward == 0
    box.snapshot(f"allowed-{box.id}", allow_secrets=True)
    reports = [step.result.secret_files for step in client.history(box.id).steps[3:]]
    assert len(reports) == 4
    assert all("/work/plain" in report for report in reports)
    assert "/work/plain" in caplog.text

    box.run("rm $KEY link")
    box.snapshot(f"clean-{box.id}", exclude=["/work/plain", "/work/large"])
