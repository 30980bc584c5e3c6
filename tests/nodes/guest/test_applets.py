import asyncio
import errno
import io
import random
import tarfile

import pytest

from dsec_nodes.guest import applets

ODD_NAME = "a b\n\udcff" + "n" * 200


async def write(box, path, data, **options):
    handle = await box.start(applets.write(path, **options))
    await box.guest.feed_all(handle, 0, data, close=True)
    return (await box.finish(handle)).exit.failure


async def listing(box, path):
    entries = applets.parse_entries(await box.output(applets.list_folder(path)))
    return {entry.name: entry for entry in entries}


def archive(*members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, kind, mode, content in members:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.mtime = kind, mode, 1234
            if kind == tarfile.REGTYPE:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
            else:
                member.linkname = content
                tar.addfile(member)
    return stream.getvalue()


@pytest.mark.parametrize("size", [0, 20 << 10, (1 << 20) + 1, 20 << 20])
async def test_files_round_trip_in_an_empty_image(make_box, make_layer, tmp_path_factory, size):
    box = await make_box(layers=[make_layer(tmp_path_factory.mktemp("empty"))])
    data = random.Random(size).randbytes(size)
    assert await write(box, f"/new/{ODD_NAME}", data, size=size, mode=0o751) is None
    assert await box.output(applets.read(ODD_NAME, cwd="/new")) == data
    [entry] = applets.parse_entries(await box.output(applets.stat(f"/new/{ODD_NAME}")))
    assert (entry.name, entry.kind, entry.mode, entry.size) == (ODD_NAME, "file", 0o751, size)


async def test_a_write_follows_links_and_keeps_owner_and_mode(box):
    await box.output("mkdir /d; cd /d; echo old >f; chown user f; chmod 4710 f; ln -s f link")
    assert await write(box, "/d/link", b"new") is None
    found = await listing(box, "/d")
    assert (found["f"].uid, found["f"].mode, found["f"].size) == (1000, 0o4710, 3)
    assert found["link"].target == "f"


async def test_a_user_writes_a_file_that_it_could_not_replace(box):
    await box.output("echo older >/f; chmod 666 /f")
    assert await write(box, "/f", b"new", user="user") is None
    assert await box.output("cat /f") == b"new"


async def test_a_failed_write_leaves_no_part_behind(make_box):
    box = await make_box(disk_mb=16)
    await write(box, "/d/f", b"old")
    assert (await write(box, "/d/f", bytes(32 << 20))).errno == errno.ENOSPC
    assert (await write(box, "/d/f", b"short", size=6)).errno == errno.ENODATA
    assert list(await listing(box, "/d")) == ["f"]
    assert await box.output("cat /d/f") == b"old"


async def test_failures_have_an_errno_and_a_path(box):
    await box.output("mkfifo /fifo; touch /secret; chmod 600 /secret")
    for program, number in [
        (applets.read("/nope"), errno.ENOENT),
        (applets.read("/etc"), errno.EISDIR),
        (applets.read("/fifo"), errno.EINVAL),
        (applets.read("/secret", user="user"), errno.EACCES),
        (applets.write("/etc/new", user="user"), errno.EACCES),
        (applets.write("/etc"), errno.EISDIR),
        (applets.list_folder("/secret"), errno.ENOTDIR),
        (applets.remove("/etc"), errno.ENOTEMPTY),
        (applets.remove("/etc/..", recursive=True), errno.EINVAL),
        (applets.pack("/nope"), errno.ENOENT),
        (applets.connect(1), errno.ECONNREFUSED),
    ]:
        failure = (await box.run(program)).exit.failure
        assert (failure.errno, failure.subject) == (number, program.command[1])


async def test_removing_a_tree_does_not_follow_links(box):
    await box.output("mkdir -p /t/a/b; touch /t/a/b/f; ln -s /etc /t/link")
    await box.output(applets.remove("/t", recursive=True))
    assert "t" not in await listing(box, "/")
    assert "passwd" in await listing(box, "/etc")


@pytest.mark.parametrize(
    "members",
    [
        [(".", tarfile.REGTYPE, 0o640, b"one file")],
        [
            (".", tarfile.DIRTYPE, 0o750, ""),
            ("./link", tarfile.SYMTYPE, 0o777, "../" + ODD_NAME),
            ("./locked", tarfile.DIRTYPE, 0o555, ""),
            (f"./locked/{ODD_NAME}", tarfile.REGTYPE, 0o755, b"x" * 513),
        ],
    ],
)
async def test_archives_round_trip(box, members):
    await box.output(applets.unpack("/tmp/a/b", user="user"), stdin=archive(*members))
    with tarfile.open(fileobj=io.BytesIO(await box.output(applets.pack("/tmp/a/b")))) as tar:
        assert members == [
            (m.name, m.type, m.mode, tar.extractfile(m).read() if m.isfile() else m.linkname)
            for m in tar
        ]
        assert {(m.uid, m.mtime) for m in tar if not m.issym()} == {(1000, 1234)}


@pytest.mark.parametrize(
    "stream",
    [
        archive(("../out", tarfile.REGTYPE, 0o644, b"")),
        archive(("cut", tarfile.REGTYPE, 0o644, bytes(2000)))[:1500],
        b"not a tar" * 100,
    ],
    ids=["escaping", "cut", "garbage"],
)
async def test_a_bad_archive_leaves_nothing(box, stream):
    await box.output("mkdir -p /d/in")
    ran = await box.run(applets.unpack("/d/in"), stdin=stream)
    assert ran.exit.failure.errno == errno.EBADMSG
    assert await box.output("find /d -type f") == b""


async def test_a_port_is_relayed_with_a_half_close(box):
    await box.start("nc -l -p 8000 -e wc -c")
    await box.until("netstat -ltn | grep -q 8000")
    assert await box.output(applets.connect(8000), stdin=bytes(3 << 20)) == b"3145728\n"


async def test_a_server_that_hangs_up_is_noticed_while_the_client_stays(box):
    await box.start("nc -l -p 8000 -e sh -c 'read v'")
    await box.until("netstat -ltn | grep -q 8000")
    handle = await box.start(applets.connect(8000))
    async with asyncio.timeout(20):
        polling = box.guest.poll(handle, wait=60)
        progress, _ = await asyncio.gather(polling, box.guest.feed(handle, 0, b"bye\n"))
    assert (progress.stdout.last, progress.exit) == (True, None)


async def test_root_cannot_look_into_an_applet(box):
    await box.start(applets.write("/held-open"))
    applet = '$(ps -o pid,user,comm | awk \'$2 == "root" && $3 != "ps" { print $1; exit }\')'
    await box.until(f"grep -q ^dsec-init /proc/{applet}/cmdline")
    for look in (": </proc/$p/mem", ": </proc/$p/exe", "readlink -v /proc/$p/fd/1"):
        await box.output(f"p=$$; {look}")
        assert b"Permission denied" in (await box.run(f"p={applet}; {look}")).stderr
