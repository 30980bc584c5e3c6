import filecmp
import hashlib
import os
import random
import stat
import tracemalloc

import pytest

import dsec
from tests.contract.probes import peak_mb
from tests.images.details import EXACT_TIME, NET_RAW, capable_file, details

MIB = 1 << 20
NAMES = ["a b", "-rf", "new\nline", "$(x)'\"\\", "ü猫", "\udcff\udcfe", "n" * 255]


def describe(root):
    found = {}
    for path in [root, *root.rglob("*")]:
        mode = path.lstat().st_mode
        content = path.is_dir() or path.is_symlink() or path.read_bytes()
        found[path.relative_to(root)] = (mode, path.is_symlink() and os.readlink(path), content)
    return found


@pytest.mark.parametrize("size", [0, 20 << 10, MIB, MIB + 1, 5 * MIB])
def test_bytes_go_in_and_come_out(box, size):
    data = random.Random(size).randbytes(size)
    box.write("/new/folder/f", data)
    assert box.run(["md5sum", "/new/folder/f"]).text[:32] == hashlib.md5(data).hexdigest()
    assert box.read("/new/folder/f") == data


def test_300_mib_stream_both_ways_in_bounded_memory(cluster, create, tmp_path):
    box = create(memory_mb=64)
    block = random.Random(4).randbytes(MIB - 3)
    with (tmp_path / "out").open("wb") as file:
        file.writelines(block + number.to_bytes(3) for number in range(300))
    before = peak_mb(cluster.pid("node"))
    tracemalloc.start()
    try:
        box.upload(tmp_path / "out", "/big")
        box.download("/big", tmp_path / "back")
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()
    assert peak_mb(cluster.pid("node")) - before < 100
    assert filecmp.cmp(tmp_path / "out", tmp_path / "back", shallow=False)
    for path in tmp_path.iterdir():
        path.unlink()


def test_a_file_larger_than_the_disk_leaves_no_part(create):
    box = create(disk_mb=16)
    box.write("/data/f", "old")
    with pytest.raises(dsec.DiskFull, match="/data/f"):
        box.write("/data/f", bytes(20 * MIB))
    assert [entry.name for entry in box.list("/data")] == ["f"]
    assert box.read("/data/f") == b"old"
    box.write("/data/f", bytes(10 * MIB))


def test_any_name(box):
    for name in NAMES:
        box.write(f"/names/{name}", name)
        assert box.read(f"/names/{name}") == os.fsencode(name)
    assert [entry.name for entry in box.list("/names")] == sorted(NAMES)


def test_a_folder_makes_the_round_trip(box, tmp_path):
    tree = tmp_path / "tree"
    (deep := tree / ("d" * 90) / ("e" * 90)).mkdir(parents=True)
    (tree / "empty").mkdir(mode=0o750)
    for number, name in enumerate(NAMES):
        (deep / name).write_bytes(random.Random(number).randbytes(number * 100_000))
    (tree / "tool").write_text("#!/bin/sh\necho ran")
    (tree / "tool").chmod(0o751)
    (tree / "hard").hardlink_to(tree / "tool")
    (tree / "link").symlink_to("tool")
    (tree / "dangling").symlink_to("/no/" + "where" * 40)
    deep.chmod(0o555)
    box.upload(tree, "/tree")
    assert box.run(["/tree/link"]).text == "ran\n"
    for _ in range(2):  # the second time, over what is there
        box.download("/tree", tmp_path / "back", outside_links=True)
        assert describe(tmp_path / "back") == describe(tree)


def test_an_upload_keeps_exact_times_and_capabilities(cluster, box, tmp_path):
    tool = capable_file(tmp_path / "tool")
    box.upload(tmp_path, "/tree")
    box.upload(tool, "/tree/alone")
    box.upload(tmp_path, "/tmp/unprivileged", user="7")
    assert box.run("stat -c %y /tree/tool").text.split()[1].endswith(".123456789")
    found = details(cluster, box.pack_changes().layer.digest)
    assert found["tree/tool"] == found["tree/alone"] == (EXACT_TIME, NET_RAW)
    assert found["tmp/unprivileged/tool"] == (EXACT_TIME, None)


def test_an_empty_folder_is_uploaded(box, tmp_path):
    box.upload(tmp_path, "/empty")
    assert box.list("/empty") == []


def test_a_download_names_the_links_that_it_leaves_out(cluster, box, tmp_path, caplog):
    (mine := tmp_path / "mine").write_text("private")
    box.run(f"mkdir -p /d/a; cd /d; echo x >f; ln -s ../f a/in; ln -s {mine} abs; ln -s ../mine up")
    box.download("/d", tmp_path / "d")
    assert "'abs'" in caplog.text
    box.download("/d", tmp_path / "d", left_out=(named := []).append)
    assert sorted(named) == ["abs", "up"]
    assert sorted(os.listdir(tmp_path / "d")) == ["a", "f"]
    assert (tmp_path / "d/a/in").read_text() == "x\n"
    assert "left out the symlink 'abs'" in cluster.dsec("cp", f"{box.id}:/d", tmp_path / "e").stderr
    cluster.dsec("cp", "--outside-links", f"{box.id}:/d", tmp_path / "all")
    assert (tmp_path / "all/up").read_text() == "private"


def test_a_download_brings_no_privilege_and_follows_no_link(box, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    box.run(f"mkdir /d; cd /d; ln -s {outside} way; touch s; chmod 6755 s; mkfifo pipe")
    box.download("/d", tmp_path / "d", outside_links=True)
    box.run("cd /d; rm way; mkdir way; echo x >way/planted")
    box.download("/d", tmp_path / "d")
    assert list(outside.iterdir()) == []
    assert (tmp_path / "d/way/planted").read_text() == "x\n"
    assert stat.S_IMODE((tmp_path / "d/s").stat().st_mode) == 0o755


def test_files_have_the_given_users_permissions(box):
    box.write("/secret", "s", mode=0o600)
    for refused in (
        lambda: box.read("/secret", user="1000"),
        lambda: box.write("/secret", "mine", user="1000"),
        lambda: box.remove("/secret", user="1000"),
    ):
        with pytest.raises(dsec.PermissionDenied):
            refused()
    box.write("/tmp/mine", "m", user="1000:1001")
    entry = box.stat("/tmp/mine")
    assert (entry.kind, entry.size, entry.uid, entry.gid) == ("file", 1, 1000, 1001)


def test_errors_are_typed_and_name_the_path(box, tmp_path):
    box.run("mkdir /d; touch /d/f; mkfifo /d/pipe; truncate -s 1G /d/huge")
    for kind, path, call in [
        (dsec.NotFound, "/d/none", box.read),
        (dsec.NotFound, "/d/none", box.stat),
        (dsec.NotFound, "/d/none", box.remove),
        (dsec.NotFound, "/d/none", lambda path: box.download(path, tmp_path / "x")),
        (dsec.NotFound, str(tmp_path / "none"), lambda path: box.upload(path, "/x")),
        (dsec.IsADirectory, "/d", box.read),
        (dsec.IsADirectory, "/d", lambda path: box.write(path, "x")),
        (dsec.NotADirectory, "/d/f", box.list),
        (dsec.FileError, "/d", box.remove),
        (dsec.FileError, "/d/pipe", box.read),
        (dsec.FileError, "/dev/zero", box.read),
        (dsec.FileError, "/d/huge", lambda path: box.read(path, max_bytes=3 * MIB)),
        (dsec.FileError, "/d/huge", lambda path: box.download(path, tmp_path / "x", max_bytes=MIB)),
    ]:
        with pytest.raises(kind, match=path):
            call(path)
    assert list(tmp_path.iterdir()) == []


def test_relative_paths_start_at_the_workdir(create):
    box = create(workdir="/not/yet")
    box.write("sub/f", "x")
    box.run("ln -s sub/f link")
    assert box.read("/not/yet/sub/f") == box.read("link") == b"x"
    listed = [(entry.name, entry.kind, entry.target) for entry in box.list()]
    assert listed == [("link", "symlink", "sub/f"), ("sub", "directory", None)]
    box.remove("sub", recursive=True)
    assert [entry.name for entry in box.list()] == ["link"]


def test_an_image_with_no_shell(client, create, box, tmp_path):
    box.download("/bin/busybox", tmp_path / "root/bin/echo")
    client.import_image(tmp_path / "root", "no-shell")
    bare = create("no-shell")
    assert bare.run(["echo", "hi"]).text == "hi\n"
    assert bare.run("echo hi").exit_code == 127
    assert bare.shell().run("echo hi").exit_code == 127
    bare.write("/f", "x")
    assert bare.read("/f") == b"x"
    assert [entry.name for entry in bare.list("/bin")] == ["echo"]


def test_a_write_keeps_hard_links_together(box):
    box.run("echo a long old text >/a; ln /a /b")
    box.write("/a", "new")
    assert box.read("/a") == box.read("/b") == b"new"


def test_a_download_of_a_file_that_states_no_size(box, tmp_path):
    box.download("/proc/meminfo", tmp_path / "meminfo")
    assert "MemTotal" in (tmp_path / "meminfo").read_text()


def test_a_write_can_give_a_file_an_owner_and_attributes(box):
    attributes = {"a.b": "x=ü", "empty": ""}
    box.write("/root/new/er/a", "one", owner="7:8", attributes=attributes)
    paths = ("/root", "/root/new", "/root/new/er", "/root/new/er/a")
    assert [(it.uid, it.gid) for it in map(box.stat, paths)] == [(0, 0), *[(7, 8)] * 3]
    box.run("cd /root/new/er; touch b; ln a c")
    box.write("/root/new/er/c", "two", owner="9:9", attributes={"a.b": "y"})
    listed = [(it.uid, it.attributes) for it in box.list("/root/new/er", attributes=True)]
    linked = (9, attributes | {"a.b": "y"})
    assert listed == [linked, (0, {}), linked]
    assert box.stat("/root/new/er/a").attributes is None
    with pytest.raises(dsec.PermissionDenied):
        box.write("/tmp/given", "", owner="0:0", user="nobody")
    with pytest.raises(dsec.InvalidRequest):
        box.write("/tmp/given", "", owner="nobody")
    assert box.list("/tmp") == []
